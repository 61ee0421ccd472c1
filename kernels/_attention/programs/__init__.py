"""The kernels' TVMScript. Importing these modules imports TVM; their entry points don't."""
