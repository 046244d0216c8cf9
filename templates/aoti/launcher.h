// Launches our kernels from an AOTInductor package, which holds this text and their binaries.
// It does what runtime/packing.py and runtime/launcher.py do, and needs only the driver and torch.
#include <cuda.h>
#include <dlfcn.h>
#include <sys/mman.h>
#include <torch/csrc/inductor/aoti_torch/c/shim.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <map>
#include <memory>
#include <mutex>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

// One process may load packages from several releases.
namespace {
namespace cutlass_templates {

constexpr int64_t kTmaAlignment = 16, kMaxSize = (int64_t{1} << 31) - 4096;
constexpr int kMaxPortableCluster = 8;

inline void require(bool holds, const char* what, const char* detail = "") {
  if (!holds) throw std::runtime_error(std::string("cutlass-templates: ") + what + detail);
}

inline void check(CUresult status, const char* what) {
  const char* name = "an unknown error";
  if (status != CUDA_SUCCESS) cuGetErrorName(status, &name);
  require(status == CUDA_SUCCESS, what, name);
}

inline void check_torch(AOTITorchError status) { require(status == AOTI_TORCH_SUCCESS, "a call of torch failed"); }

inline int64_t floor_div(int64_t x, int64_t y) { return x / y - (x % y != 0 && (x < 0) != (y < 0)); }
inline int64_t ceil_div(int64_t x, int64_t y) { return -floor_div(-x, y); }
inline int64_t round_up(int64_t x, int64_t multiple) { return ceil_div(x, multiple) * multiple; }

inline char* address(AtenTensorHandle tensor) {
  void* data = nullptr;
  check_torch(aoti_torch_get_data_ptr(tensor, &data));
  return static_cast<char*>(data);
}

// A tensor as (batch, rows, columns).
struct View {
  char* data;
  int64_t size_bytes;
  std::array<int64_t, 3> shape, strides;

  View transposed(bool is_so) const {
    if (!is_so) return *this;
    return {data, size_bytes, {shape[0], shape[2], shape[1]}, {strides[0], strides[2], strides[1]}};
  }

  bool is_empty() const { return !shape[0] || !shape[1] || !shape[2]; }
  int64_t width_bytes() const { return shape[2] * size_bytes; }
  // The stride of a dimension of size 1 is arbitrary, but TMA checks it all the same.
  int64_t row_bytes() const { return shape[1] > 1 ? strides[1] * size_bytes : round_up(width_bytes(), kTmaAlignment); }
  int64_t layer_bytes() const { return shape[0] > 1 ? strides[0] * size_bytes : row_bytes(); }

  bool is_aligned(int64_t bytes) const {
    const bool starts = (reinterpret_cast<uintptr_t>(data) | row_bytes() | layer_bytes()) % bytes == 0;
    return starts && (strides[2] == 1 || shape[2] == 1) && row_bytes() >= width_bytes();
  }

  // With the strides that a kernel which moves whole vectors checks.
  View vectorised() const { return {data, size_bytes, shape, {layer_bytes() / size_bytes, row_bytes() / size_bytes, 1}}; }
};

// As ct::Append.
struct Append {
  char *cache, *positions;
  int64_t strides[3];
  int32_t tokens, capacity, position_stride, position_step;
};

enum class Map { kWhole, kEdge, kSliding };

template <size_t Bytes>
struct Params {
  alignas(128) char bytes[Bytes] = {};

  template <class T>
  void put(size_t at, const T& value) {
    std::memcpy(bytes + at, &value, sizeof(T));
  }

  template <class T>
  void size(size_t at, int64_t value) {
    require(static_cast<int64_t>(static_cast<T>(value)) == value, "a size is too large for its kernel");
    put(at, static_cast<T>(value));
  }

  void tensor(size_t at, const View& view) {
    put(at, view.data);
    put(at + sizeof(view.data), view.strides);
  }

  void map(size_t at, const View& view, Map kind, uint32_t inner, uint32_t outer, CUtensorMapDataType type,
           CUtensorMapSwizzle swizzle) {
    const auto [batch, rows, cols] = view.shape;
    require(std::max({batch, rows, cols}) <= kMaxSize, "a size is too large for TMA");
    const bool slides = kind == Map::kSliding;
    const cuuint64_t shape[] = {cuuint64_t(cols), cuuint64_t(rows), cuuint64_t(slides ? rows : batch)};
    const cuuint64_t strides[] = {cuuint64_t(view.row_bytes()), cuuint64_t(slides ? view.row_bytes() : view.layer_bytes())};
    const cuuint32_t box[] = {inner, kind == Map::kEdge && rows % outer ? uint32_t(rows % outer) : outer, 1};
    const cuuint32_t steps[] = {1, 1, 1};
    check(cuTensorMapEncodeTiled(reinterpret_cast<CUtensorMap*>(bytes + at), type, 3, view.data, shape, strides, box,
                                 steps, CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle, CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
                                 CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE),
          "cannot make a tensor map: ");
  }
};

// One call of the graph. torch gives its scratch memory out again only to later work on the stream.
class Call {
 public:
  const CUstream stream;
  const int32_t device_type, device;
  // Each member's inputs, and then each member's outputs.
  std::vector<View> views;
  const std::vector<int64_t> sizes;
  const std::vector<Append> appends;
  bool has_copies = false;

  Call(void* stream, int32_t device_type, int32_t device, std::vector<View> views, std::vector<int64_t> sizes,
       std::vector<Append> appends)
      : stream(static_cast<CUstream>(stream)), device_type(device_type), device(device), views(std::move(views)),
        sizes(std::move(sizes)), appends(std::move(appends)) {}

  bool has_work(size_t first_output) const {
    if (std::all_of(views.begin() + first_output, views.end(), [](const View& x) { return x.is_empty(); })) return false;
    require(std::count(sizes.begin(), sizes.end(), 0) == 0, "a package cannot sum or reduce over a size of 0");
    return true;
  }

  char* scratch(int64_t bytes) {
    const int64_t stride = 1;
    AtenTensorHandle tensor;
    check_torch(aoti_torch_empty_strided(1, &bytes, &stride, aoti_torch_dtype_uint8(), device_type, device, &tensor));
    return address(hold(tensor));
  }

  View partials(int64_t batch, int64_t parts, int64_t values) {
    return {scratch(4 * batch * parts * values), 4, {batch, parts, values}, {parts * values, values, 1}};
  }

  // Puts an aligned copy in the place of a tensor that the kernel cannot address.
  void align(size_t position, bool transposed, int64_t bytes, bool needs_whole_rows, bool is_read, bool is_written) {
    const View own = views[position].transposed(transposed);
    if (own.is_aligned(bytes) && !(needs_whole_rows && own.width_bytes() % bytes)) return;
    const auto [batch, rows, cols] = own.shape;
    const int64_t pitch = round_up(own.width_bytes(), kTmaAlignment) / own.size_bytes;
    const bool is_shared = own.strides[0] == 0;
    const View staged = {scratch((is_shared ? 1 : batch) * rows * pitch * own.size_bytes), own.size_bytes, own.shape,
                         {is_shared ? 0 : rows * pitch, pitch, 1}};
    if (is_read) copy(own, staged);
    if (is_written) copies_back_.emplace_back(staged, own);
    views[position] = staged.transposed(transposed);
    has_copies = true;
  }

  void finish() {
    for (const auto& [from, to] : copies_back_) copy(from, to);
  }

 private:
  AtenTensorHandle hold(AtenTensorHandle tensor) {
    return held_.emplace_back(tensor, aoti_torch_delete_tensor_object).get();
  }

  AtenTensorHandle as_tensor(View view) {
    if (view.strides[0] == 0) view.shape[0] = 1;
    const int32_t dtype = view.size_bytes == 1   ? aoti_torch_dtype_int8()
                          : view.size_bytes == 2 ? aoti_torch_dtype_int16()
                          : view.size_bytes == 4 ? aoti_torch_dtype_int32()
                                                 : aoti_torch_dtype_int64();
    AtenTensorHandle tensor;
    check_torch(aoti_torch_create_tensor_from_blob(view.data, 3, view.shape.data(), view.strides.data(), 0, dtype,
                                                   device_type, device, &tensor));
    return hold(tensor);
  }

  void copy(const View& from, const View& to) { check_torch(aoti_torch_copy_(as_tensor(to), as_tensor(from), 0)); }

  std::vector<std::unique_ptr<AtenTensorOpaque, AOTITorchError (*)(AtenTensorHandle)>> held_;
  std::vector<std::pair<View, View>> copies_back_;
};

// A new thread has no context until it calls CUDA's runtime.
inline CUcontext current_context(CUdevice device) {
  CUcontext context = nullptr;
  check(cuCtxGetCurrent(&context), "cannot find the context: ");
  if (!context) {
    check(cuDevicePrimaryCtxRetain(&context, device), "cannot make a context: ");
    check(cuCtxSetCurrent(context), "cannot enter the context: ");
  }
  return context;
}

inline int sm_count(CUdevice device) {
  int count = 0;
  check(cuDeviceGetAttribute(&count, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, device), "cannot count the SMs: ");
  return count;
}

// A function of a cubin. It is never unloaded, since a CUDA graph may refer to it.
struct Kernel {
  struct Loaded {
    CUfunction function;
    int64_t resident_clusters;
  };

  const char* name;
  std::string_view image;
  unsigned threads, smem_bytes, cluster;
  bool dependent;
  // How many CTAs wait for one another, and so must run at once.
  unsigned least_sms;
  std::mutex mutex = {};
  std::map<CUcontext, Loaded> by_context = {};

  Loaded load(const Call& call) {
    const CUcontext context = current_context(call.device);
    const std::lock_guard<std::mutex> lock(mutex);
    if (const auto found = by_context.find(context); found != by_context.end()) return found->second;
    CUmodule module;
    CUfunction function;
    check(cuModuleLoadData(&module, image.data()), "the package is for another GPU, or a newer driver: ");
    check(cuModuleGetFunction(&function, module, name), "cannot find a kernel: ");
    check(cuFuncSetAttribute(function, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, smem_bytes),
          "cannot reserve shared memory: ");
    if (cluster > kMaxPortableCluster) {
      check(cuFuncSetAttribute(function, CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED, 1), "cannot allow a cluster: ");
    }
    int count = 0;
    if (cluster == 1) {
      check(cuOccupancyMaxActiveBlocksPerMultiprocessor(&count, function, threads, smem_bytes), "cannot fit CTAs: ");
      count *= sm_count(call.device);
    } else {
      CUlaunchAttribute attributes[2] = {};
      const CUlaunchConfig config = configured({cluster, 1, 1}, nullptr, false, attributes);
      check(cuOccupancyMaxActiveClusters(&count, function, &config), "cannot fit clusters: ");
    }
    require(count > 0, "this GPU cannot hold one cluster of ", name);
    return by_context[context] = {function, count};
  }

  void launch(const Call& call, const Loaded& loaded, std::array<int64_t, 3> grid, void* params) const {
    require(*std::max_element(grid.begin(), grid.end()) <= INT32_MAX, "the grid is too large for ", name);
    if (CUgreenCtx green = nullptr; least_sms > 2 && cuStreamGetGreenCtx(call.stream, &green) == CUDA_SUCCESS && green) {
      CUdevResource found;
      check(cuGreenCtxGetDevResource(green, &found, CU_DEV_RESOURCE_TYPE_SM), "cannot count the SMs: ");
      require(found.sm.smCount >= least_sms, "the green context has too few SMs for ", name);
    }
    CUlaunchAttribute attributes[2] = {};
    const CUlaunchConfig config = configured(grid, call.stream, dependent, attributes);
    check(cuLaunchKernelEx(&config, loaded.function, &params, nullptr), "cannot launch a kernel: ");
  }

  CUlaunchConfig configured(std::array<int64_t, 3> grid, CUstream stream, bool starts_early,
                            CUlaunchAttribute* attributes) const {
    unsigned count = 0;
    if (cluster > 1) {
      attributes[count].id = CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION;
      attributes[count++].value.clusterDim = {cluster, 1, 1};
    }
    if (starts_early) {
      attributes[count].id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
      attributes[count++].value.programmaticStreamSerializationAllowed = 1;
    }
    return {unsigned(grid[0]), unsigned(grid[1]), unsigned(grid[2]), threads, 1, 1, smem_bytes, stream, attributes, count};
  }
};

// A shared library of the collective family, which is loaded from memory.
struct Library {
  std::string_view image;
  std::mutex mutex = {};
  void* handle = nullptr;
  std::vector<CUcontext> prepared = {};

  void launch(const Call& call, const void* params) {
    prepare(current_context(call.device));
    const auto run = reinterpret_cast<const char* (*)(const void*, int, void*)>(dlsym(handle, "ct_launch"));
    const char* error = run(params, sm_count(call.device), call.stream);
    require(!error, "cannot launch a kernel: ", error ? error : "");
  }

  void prepare(CUcontext context) {
    const std::lock_guard<std::mutex> lock(mutex);
    if (!handle) {
      const int file = memfd_create("kernel.so", MFD_CLOEXEC);  // left open, or the loader confuses two
      require(file >= 0 && write(file, image.data(), image.size()) == ssize_t(image.size()), "cannot unpack a kernel");
      handle = dlopen(("/proc/self/fd/" + std::to_string(file)).c_str(), RTLD_NOW);
      require(handle, "cannot load a kernel: ", handle ? "" : dlerror());
    }
    if (std::count(prepared.begin(), prepared.end(), context)) return;
    const char* error = reinterpret_cast<const char* (*)()>(dlsym(handle, "ct_prepare"))();
    require(!error, "the package is for another GPU, or a newer driver: ", error ? error : "");
    prepared.push_back(context);
  }
};

}  // namespace cutlass_templates
}  // namespace
