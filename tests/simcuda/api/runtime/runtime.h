/* The runtime API (libcudart) of CUDA 12 and later, over the simulated machine.
 *
 * It is built several times, because PyTorch and CuPy each carry their own runtime and share only
 * the driver. So each copy has its own last error, and its own idea of the last device set.
 */
#pragma once
#include "machine.h"
#include <cuda_runtime_api.h>

#pragma GCC visibility push(hidden)

/* Keeps a failure for cudaGetLastError, and returns the status that it was given. */
cudaError_t remember(int status);

/* These start the driver if need be, and remember their own failures. */
cudaError_t need_driver(void);
cudaError_t need_device(int device);
cudaError_t need_context(void);

#pragma GCC visibility pop
