"""What every layer uses: checks of users' values, tables, progress bars and the cache folder."""
