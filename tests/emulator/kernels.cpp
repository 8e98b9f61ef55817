// CUDA's dispatch keys for torch's CPU build: each kernel relabels its tensors and runs the CPU's.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/SparseTensorImpl.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/CPUAllocator.h>
#include <c10/util/ScopeExit.h>
#include <torch/csrc/distributed/c10d/Work.hpp>
#include <torch/library.h>
#include <map>
#include <mutex>
using namespace c10;
static thread_local DeviceIndex here = 0;
static int gpus = 8;
static std::string take_scalars, wait, as_one;  // names of operators, between spaces
static void (*note)(const char*, int, int) = nullptr;  // name, launches, whether the host waits
static bool refuses_syncs = false;
static thread_local bool in_launch = false;  // of a kernel that Python emulates
static std::mutex books;
static at::Generator& generator = *new at::Generator;  // the GPU's. It is one of the CPU's, which the kernels can use.
static Device gpu() { return Device(kCUDA, here); }

struct Guard final : impl::DeviceGuardImplInterface {
  DeviceType type() const override { return kCUDA; }
  Device exchangeDevice(Device d) const override { auto old = gpu(); setDevice(d); return old; }
  Device getDevice() const override { return gpu(); }
  void setDevice(Device d) const override { if (d.has_index()) here = d.index(); }
  void uncheckedSetDevice(Device d) const noexcept override { setDevice(d); }
  Stream getStream(Device d) const override { return Stream(Stream::DEFAULT, d.has_index() ? d : gpu()); }
  Stream getDefaultStream(Device d) const override { return getStream(d); }
  Stream getNewStream(Device d, int) const override { return getStream(d); }
  Stream exchangeStream(Stream s) const override { return s; }
  DeviceIndex deviceCount() const noexcept override { return gpus; }
  void record(void**, const Stream&, const DeviceIndex, const EventFlag) const override {}
  void block(void*, const Stream&) const override {}
  bool queryEvent(void*) const override { return true; }
  bool queryStream(const Stream&) const override { return true; }
  void synchronizeStream(const Stream&) const override {}
  void synchronizeDevice(const DeviceIndex) const override {}
  bool isStreamCapturing(const Stream&) const { return false; }  // not in every torch
};
struct Pinned final : Allocator {
  static inline std::map<const char*, size_t> ranges;
  static void release(void* p) {
    std::lock_guard lock(books);
    ranges.erase((char*)p);
    free(p);
  }
  static bool has(const void* p) {
    std::lock_guard lock(books);
    auto after = ranges.upper_bound((const char*)p);
    return after != ranges.begin() && p < std::prev(after)->first + std::prev(after)->second;
  }
  DataPtr allocate(size_t size) override {
    std::lock_guard lock(books);
    void* p = aligned_alloc(64, size / 64 * 64 + 64);
    ranges[(char*)p] = size + 1;
    return {p, p, &release, Device(kCPU)};
  }
  void copy_data(void* to, const void* from, size_t size) const override { memcpy(to, from, size); }
};
// The storages that kernels have made since the peak was first reset.
static std::map<StorageImpl*, weak_intrusive_ptr<StorageImpl>> storages;
static long peak = -1;
extern "C" long allocated() {
  std::lock_guard lock(books);
  std::erase_if(storages, [](auto& pair) { return pair.second.expired(); });
  long total = 0;
  for (auto& pair : storages) total += pair.first->nbytes();
  return total;
}
static void book(const at::Tensor& t) {
  if (peak < 0 || !t.has_storage()) return;
  std::lock_guard lock(books);
  storages.emplace(t.storage().unsafeGetStorageImpl(), t.storage().getWeakStorageImpl());
}
struct Hooks final : at::CUDAHooksInterface {
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasCUDA() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  DeviceIndex deviceCount() const override { return gpus; }
  DeviceIndex getCurrentDevice() const override { return here; }
  Allocator* getPinnedMemoryAllocator() const override { static Pinned one; return &one; }
  bool isPinnedPtr(const void* p) const override { return Pinned::has(p); }
};
struct Impl : TensorImpl {
  static void label(TensorImpl* t, Device d) {
    static_cast<Impl*>(t)->device_opt_ = d;
    t->_change_backend_component_keys(d);
    if (t->is_sparse()) {
      label(static_cast<at::SparseTensorImpl*>(t)->indices().unsafeGetTensorImpl(), d);
      label(static_cast<at::SparseTensorImpl*>(t)->values().unsafeGetTensorImpl(), d);
    } else if (t->has_storage())
      t->unsafe_storage().unsafeGetStorageImpl()->_mutable_data_ptr_no_checks().unsafe_set_device(d);
  }
};
static void collect(const IValue& v, std::vector<at::Tensor>& out) {
  if (v.isTensor() && v.toTensor().defined()) out.push_back(v.toTensor());
  if (v.isList()) for (const IValue& item : v.toListRef()) collect(item, out);
}
static bool among(const std::string& name, const std::string& words) {
  return words.find(" " + name.substr(name.find("::") + 2) + " ") != std::string::npos;
}
// CUDA's kernels on lists take one launch only if the tensors that meet are dense and alike.
static int launches(const torch::jit::Stack& stack, size_t base) {
  if (!stack[base].isTensorList()) return 1;
  auto first = stack[base].toTensorVector();
  for (size_t i = base; i < stack.size(); i++)
    for (size_t j = 0; stack[i].isTensorList() && j < stack[i].toTensorList().size(); j++) {
      at::Tensor t = stack[i].toTensorList()[j];
      if (!t.is_cuda()) continue;
      bool alike = !t.is_sparse() && t.is_non_overlapping_and_dense() && t.sizes() == first[j].sizes();
      for (int d = 0; alike && d < t.dim(); d++) alike = t.size(d) == 1 || t.stride(d) == first[j].stride(d);
      if (!alike) return first.size();
    }
  return 1;
}
static void on_cpu(const OperatorHandle& op, DispatchKeySet keys, torch::jit::Stack* stack) {
  const auto& schema = op.schema();
  const auto& name = schema.name();
  size_t base = stack->size() - schema.arguments().size();
  if (among(name, " record_stream ")) return stack->resize(base);
  bool copy = among(name, " copy_ "), indexes = among(name, " index _index_put_impl_ ");
  bool lists = name.rfind("aten::_foreach", 0) == 0;
  bool scalars = op.hasTag(at::Tag::pointwise) || lists || among(name, take_scalars);
  std::vector<std::pair<at::Tensor, Device>> moved;
  std::optional<Device> device;
  bool sync = among(name, wait), draws = op.hasTag(at::Tag::nondeterministic_seeded);
  sync |= among(name, " repeat_interleave ") && stack->back().isNone();
  for (size_t i = base; i < stack->size(); i++) {
    IValue& v = (*stack)[i];
    if (v.isDevice() && v.toDevice().is_cuda()) {
      device = v.toDevice().has_index() ? v.toDevice() : gpu();
      v = Device(kCPU);
    }
    TORCH_CHECK(!v.isGenerator(), "Expected a 'cuda' device type for generator but found 'cpu'");
    if (v.isNone() && schema.arguments()[i - base].name() == "generator") v = generator, draws = false;
    if (v.isStorage()) v.toStorage().unsafeGetStorageImpl()->_mutable_data_ptr_no_checks().unsafe_set_device(Device(kCPU));
    std::vector<at::Tensor> found;
    collect(v, found);
    auto alias = schema.arguments()[i - base].alias_info();
    for (auto& t : found) {
      sync |= indexes && v.isList() && t.scalar_type() == kBool;
      if (t.is_cuda()) {
        TORCH_CHECK(copy || !device || *device == t.device(), "Expected all tensors to be on the same device, but found ", *device, " and ", t.device(), " in ", name);
        device = t.device();
        moved.emplace_back(t, t.device());
      } else if (copy || (indexes && v.isList())) {
        sync |= !(copy && stack->back().toBool() && Pinned::has(t.const_data_ptr()));
      } else if (!t.unsafeGetTensorImpl()->is_wrapped_number()) {
        TORCH_CHECK(scalars && !t.dim() && !(alias && alias->isWrite()), "Expected all tensors to be on the same device, but found cuda and ", t.device(), " in ", name);
      }
    }
  }
  TORCH_CHECK(!indexes || (*stack)[base].toTensor().is_cuda(), "indices should be either on cpu or on the same device as the indexed tensor (cpu)");
  auto first = schema.arguments().empty() ? nullptr : schema.arguments()[0].alias_info();
  bool free = (first && !first->isWrite()) || among(name, " empty empty_strided resize_ set_ _unsafe_view ");
  bool idle = in_launch || (copy && !(*stack)[base].toTensor().numel());
  free |= idle, sync &= !idle;
  TORCH_CHECK(!(sync && refuses_syncs), "called a synchronizing CUDA operation: ", name);
  if (note && !free) note(name.c_str(), lists ? launches(*stack, base) : 1, sync);
  for (auto& pair : moved) Impl::label(pair.first.unsafeGetTensorImpl(), Device(kCPU));
  auto restore = make_scope_exit([&] {
    for (auto& pair : moved) Impl::label(pair.first.unsafeGetTensorImpl(), pair.second);
  });
  auto swap_generators = [&] {  // for a kernel that knows only the CPU's
    if (!draws) return;
    at::Generator host = at::detail::getDefaultCPUGenerator();
    auto state = host.get_state();
    host.set_state(generator.get_state()), generator.set_state(state);
  };
  swap_generators();
  auto swap_back = make_scope_exit(swap_generators);
  bool sparse = keys.has(DispatchKey::Sparse);
  op.redispatchBoxed(DispatchKeySet(sparse ? DispatchKey::SparseCPU : DispatchKey::CPU), stack);
  for (size_t i = base; i < stack->size(); i++) {
    if (name.rfind("c10d::", 0) == 0) {
      if ((*stack)[i].isCustomClass()) (*stack)[i].toCustomClass<c10d::Work>()->wait();
    } else if (!copy) {
      std::vector<at::Tensor> found;
      collect((*stack)[i], found);
      for (auto& t : found) Impl::label(t.unsafeGetTensorImpl(), device.value_or(gpu())), book(t);
    }
  }
  if (peak >= 0) peak = std::max(peak, allocated());
}
extern "C" int current_device() { return here; }
extern "C" void set_device(int index) { here = index; }
extern "C" void set_note(void (*f)(const char*, int, int)) { note = f; }
extern "C" void begin_launch(const char* name) {
  if (note && name) note(name, 1, 0);
  in_launch = true;
}
extern "C" void end_launch() { in_launch = false; }
extern "C" void refuse_syncs(int on) { refuses_syncs = on; }
extern "C" long most_allocated() { return std::max(peak, 0L); }
extern "C" void reset_peak() { peak = allocated(); }
extern "C" void set_generator(GeneratorImpl* g) { generator = at::Generator(intrusive_ptr<GeneratorImpl>::reclaim_copy(g)); }
extern "C" void install(int count, const char* a, const char* b, const char* c) {
  gpus = count, take_scalars = a, wait = b, as_one = c;
  impl::registerDeviceGuard(kCUDA, new Guard);
  new (const_cast<at::CUDAHooksInterface*>(&at::detail::getCUDAHooks())) Hooks;
  SetAllocator(kCUDA, GetCPUAllocator());
  for (const auto& name : Dispatcher::singleton().getAllOpNames()) {
    auto op = Dispatcher::singleton().findSchema(name);
    auto space = name.name.substr(0, name.name.find("::"));
    if (!op || (space != "aten" && space != "c10d")) continue;
    bool whole = among(name.name, as_one) || name.name.rfind("aten::_foreach", 0) == 0;
    for (auto [cpu, cuda] : {std::pair{DispatchKey::CPU, DispatchKey::CUDA}, {DispatchKey::SparseCPU, DispatchKey::SparseCUDA}})
      if (op->hasKernelForDispatchKey(cpu) || (whole && cpu == DispatchKey::CPU))
        (new torch::Library(torch::Library::IMPL, space, cuda, __FILE__, __LINE__))
            ->impl(toString(name).c_str(), torch::CppFunction::makeFromBoxedFunction<&on_cpu>());
  }
}
