"""What is fixed about a phase before it runs: its precision, devices and kernels."""
