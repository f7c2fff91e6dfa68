#pragma once

/// Marks a function of a kernel that the host's compiler builds too, for a mock GPU to run.
#ifdef __CUDA_ARCH__
#define LFC_ON_DEVICE __device__
#else
#define LFC_ON_DEVICE
#endif
