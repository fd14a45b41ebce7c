"""The `lanes` engine on a CPU: compiled kernels that step one client of many jobs at a time."""
