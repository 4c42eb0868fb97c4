#pragma once

/// Marks a function that CPU and CUDA code share.
#ifdef __CUDACC__
#define DTPLAN_SHARED __host__ __device__ inline
#else
#define DTPLAN_SHARED inline
#endif
