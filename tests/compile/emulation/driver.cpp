// Stands in for CUDA's driver, and for a library of the collective family. Each launch goes to a hook.
#include <cuda.h>

#include <cstdint>
#include <cstring>

extern "C" {

// The numbers are the grid, the threads, the shared memory, the cluster, and whether it is dependent.
void (*hook)(const char* name, const char* image, const int64_t* numbers, const void* params);

struct CUfunc_st {
  const char *name, *image;
};

CUresult cuGetErrorName(CUresult, const char**) { return CUDA_SUCCESS; }
CUresult cuCtxGetCurrent(CUcontext* context) { return *context = nullptr, CUDA_SUCCESS; }
CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice) { return *context = CUcontext(1), CUDA_SUCCESS; }
CUresult cuCtxSetCurrent(CUcontext) { return CUDA_SUCCESS; }
CUresult cuDeviceGetAttribute(int* count, CUdevice_attribute, CUdevice) { return *count = 6, CUDA_SUCCESS; }
CUresult cuFuncSetAttribute(CUfunction, CUfunction_attribute, int) { return CUDA_SUCCESS; }
CUresult cuStreamGetGreenCtx(CUstream, CUgreenCtx* green) { return *green = nullptr, CUDA_SUCCESS; }
CUresult cuGreenCtxGetDevResource(CUgreenCtx, CUdevResource*, CUdevResourceType) { return CUDA_ERROR_UNKNOWN; }
CUresult cuModuleLoadData(CUmodule* module, const void* image) { return *module = CUmodule(image), CUDA_SUCCESS; }
CUresult cuOccupancyMaxActiveClusters(int* count, CUfunction, const CUlaunchConfig*) { return *count = 12, CUDA_SUCCESS; }
CUresult cuOccupancyMaxActiveBlocksPerMultiprocessor(int* count, CUfunction, int, size_t) { return *count = 2, CUDA_SUCCESS; }

CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
  *function = new CUfunc_st{name, reinterpret_cast<const char*>(module)};
  return CUDA_SUCCESS;
}

CUresult cuTensorMapEncodeTiled(CUtensorMap* map, CUtensorMapDataType type, cuuint32_t, void* data, const cuuint64_t* shape,
                                const cuuint64_t* strides, const cuuint32_t* box, const cuuint32_t*, CUtensorMapInterleave,
                                CUtensorMapSwizzle swizzle, CUtensorMapL2promotion, CUtensorMapFloatOOBfill) {
  const uint64_t words[] = {uint64_t(data), shape[0], shape[1], shape[2], strides[0], strides[1],
                            box[0],         box[1],   box[2],   type,     swizzle};
  std::memcpy(map, words, sizeof(words));
  return (uint64_t(data) | strides[0] | strides[1]) % 16 || uint64_t(map) % 64 ? CUDA_ERROR_INVALID_VALUE : CUDA_SUCCESS;
}

CUresult cuLaunchKernelEx(const CUlaunchConfig* config, CUfunction function, void** params, void**) {
  int64_t numbers[] = {config->gridDimX, config->gridDimY, config->gridDimZ, config->blockDimX, config->sharedMemBytes, 1, 0};
  for (const CUlaunchAttribute* each = config->attrs; each < config->attrs + config->numAttrs; ++each) {
    if (each->id == CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION) numbers[5] = each->value.clusterDim.x;
    else numbers[6] = each->value.programmaticStreamSerializationAllowed;
  }
  hook(function->name, function->image, numbers, *params);
  return CUDA_SUCCESS;
}

const char* ct_prepare() { return nullptr; }
const char* ct_launch(const void* params, int, void*) { return hook(nullptr, nullptr, nullptr, params), nullptr; }
}
