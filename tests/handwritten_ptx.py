"""Runs a few lines of PTX in the emulator, with neither JAX nor a compiler."""

import numpy as np

from tests.emulator import Kernel

# %in and %out are the buffers, %own_in and %own_out a thread's 32 bytes of each, and %shared shared memory.
_PTX = """
.version 9.0
.target sm_90a
.address_size 64
.extern .shared .align 16 .b8 shared_memory[];
.visible .entry handwritten(
    .param .u64 input,
    .param .u64 output
)
{{
    .reg .pred %p<4>;
    .reg .b16 %h<4>;
    .reg .b32 %r<8>, %thread, %shared;
    .reg .b64 %d<4>, %in, %out, %own_in, %own_out;
    ld.param.u64 %in, [input];
    ld.param.u64 %out, [output];
    mov.u32 %thread, %tid.x;
    mov.u32 %shared, shared_memory;
    mad.wide.u32 %own_in, %thread, 32, %in;
    mad.wide.u32 %own_out, %thread, 32, %out;
    {body}
    ret;
}}
"""
_HOST = """
define void @handwritten(ptr %0, ptr %1) {{
  %2 = alloca [2 x i64], align 8
  store ptr %1, ptr %2, align 8
  %3 = getelementptr ptr, ptr %1, i32 1
  %4 = getelementptr i64, ptr %2, i32 1
  store ptr %3, ptr %4, align 8
  call void @mosaic_gpu_build_kernel_spec(ptr %0, i32 1, i32 {blocks}, i32 1, i32 {cluster}, i32 0, i32 0, \
i32 {threads}, i32 1, i32 1, i32 {shared_bytes}, i32 0, i32 2, ptr %2, ptr %2)
"""


def run_ptx(body, inputs=None, *, threads=32, blocks=1, cluster=0, shared_bytes=1024):
    """`inputs` has 32 bytes for each thread, and so does the result."""
    host = _HOST.format(threads=threads, blocks=blocks, cluster=cluster, shared_bytes=shared_bytes)
    inputs = np.zeros((threads, 32), np.uint8) if inputs is None else inputs
    kernel = Kernel(_PTX.format(body=body), host, buffer_count=2)
    return kernel.run([inputs.view(np.uint8).ravel()], [32 * threads])[0].reshape(threads, 32)
