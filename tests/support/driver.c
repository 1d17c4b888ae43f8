/* Enough of CUDA's driver for Triton's launchers to run. A launch is only reported, to `on_launch`. */
#include <cuda.h>
#include <string.h>

void (*on_launch)(const CUlaunchConfig *, CUfunction, void **);

CUresult cuLaunchKernelEx(const CUlaunchConfig *config, CUfunction f, void **parameters, void **extra) {
  if (on_launch) on_launch(config, f, parameters);
  return CUDA_SUCCESS;
}

CUresult cuTensorMapEncodeTiled(CUtensorMap *map, CUtensorMapDataType type, cuuint32_t rank, void *address,
                                const cuuint64_t *sizes, const cuuint64_t *strides, const cuuint32_t *box,
                                const cuuint32_t *steps, CUtensorMapInterleave interleave,
                                CUtensorMapSwizzle swizzle, CUtensorMapL2promotion promotion,
                                CUtensorMapFloatOOBfill fill) {
  cuuint64_t words[16] = {(cuuint64_t)address, type, swizzle, fill};
  for (int i = 0; i < rank; i++) {
    words[4 + i] = sizes[i];
    words[8 + i] = i + 1 < rank ? strides[i] : 0;
    words[12 + i] = box[i];
  }
  memcpy(map, words, sizeof words);
  return CUDA_SUCCESS;
}

CUresult cuPointerGetAttribute(void *data, CUpointer_attribute attribute, CUdeviceptr pointer) {
  *(CUdeviceptr *)data = pointer;
  return CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext *context) {
  *context = (CUcontext)1;
  return CUDA_SUCCESS;
}

CUresult cuDriverGetVersion(int *version) {
  *version = 13000;
  return CUDA_SUCCESS;
}
