// "sim": a PrivateUse1 accelerator in host memory whose copies are DEFERRED.
// A stream is a queue of closures that run only when something forces them.
// Compute ops drain the current stream (only that one), then run on the CPU.
#include <ATen/EmptyTensor.h>
#include <ATen/core/CachingHostAllocator.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <ATen/native/CPUFallback.h>
#include <ATen/ops/from_blob.h>
#include <c10/core/CachingDeviceAllocator.h>
#include <c10/core/DeviceGuard.h>
#include <torch/library.h>

#include <cstring>
#include <deque>
#include <map>
#include <set>

namespace {
using at::Tensor;
using c10::Device;
using c10::DeviceIndex;
using c10::Stream;
constexpr auto SIM = c10::DeviceType::PrivateUse1;
constexpr int NDEV = 4;  // stream ids 0..NDEV-1 are the default streams

// ---- streams and events ----
struct Queue {
  std::deque<std::function<void()>> ops;
  int64_t pushed = 0, done = 0;
  int device;
};
struct Mark {
  int64_t stream = 0, count = 0;
};  // "the first `count` ops of `stream`"
struct Block {
  char* ptr;
  size_t size;
  int64_t stream;
  std::set<int64_t> users;
  std::vector<Mark> pending;
};
enum Stat { H2D, H2D_PAGEABLE, D2H, D2D, HOST_SYNCS, PINNED_BLOCKS, LIVE_BYTES, NSTAT };
struct State {
  std::recursive_mutex mu;
  std::deque<Queue> queues;
  std::vector<Block*> cached;
  std::map<const char*, size_t> pinned;
  int64_t stats[NSTAT] = {};
  bool eager_side = false;
  State() {
    for (int d = 0; d < NDEV; d++) queues.push_back({{}, 0, 0, d});
  }
};
State& G = *new State;  // never destroyed: tensors die late at exit
#define LOCK std::lock_guard<std::recursive_mutex> lock(G.mu)
thread_local DeviceIndex cur_device = 0;
thread_local int64_t cur_stream[NDEV] = {0, 1, 2, 3};
thread_local bool internal = false;  // inside a compute op: copies are immediate and uncounted
struct Internal {
  bool old = std::exchange(internal, true);
  ~Internal() { internal = old; }
};

Mark tail(int64_t s) { return {s, G.queues[s].pushed}; }
bool reached(Mark m) { return G.queues[m.stream].done >= m.count; }
void run_to(Mark m) {
  auto& q = G.queues[m.stream];
  while (!reached(m)) {
    auto op = std::move(q.ops.front());
    q.ops.pop_front();
    op();
    q.done++;
  }
}
void push(int64_t s, std::function<void()> op) {
  G.queues[s].ops.push_back(std::move(op));
  G.queues[s].pushed++;
  if (G.eager_side && s >= NDEV) run_to(tail(s));
}
void wait(int64_t s, Mark m) {
  push(s, [m] { run_to(m); });
}
DeviceIndex index(Device d) {
  TORCH_CHECK(d.index() < NDEV, "invalid device ordinal");
  return d.has_index() ? d.index() : cur_device;
}
Stream wrap(int64_t s) { return Stream(Stream::UNSAFE, Device(SIM, G.queues[s].device), s); }

// ---- device memory: freed blocks are reused at once on the stream that allocated them ----
void free_device(void* ctx) {
  LOCK;
  auto* b = static_cast<Block*>(ctx);
  for (auto s : b->users) b->pending.push_back(tail(s));
  b->users.clear();
  G.stats[LIVE_BYTES] -= b->size;
  G.cached.push_back(b);
}
struct DeviceAlloc final : c10::DeviceAllocator {
  c10::DataPtr allocate(size_t n) override {
    LOCK;
    Device dev(SIM, cur_device);
    if (!n) return {nullptr, dev};
    n = (n + 511) / 512 * 512;
    int64_t s = cur_stream[cur_device];
    auto it = std::find_if(G.cached.rbegin(), G.cached.rend(), [&](Block* b) {
      return b->size == n && b->stream == s && std::all_of(b->pending.begin(), b->pending.end(), reached);
    });
    Block* b;
    if (it != G.cached.rend()) {
      b = *it;
      b->pending.clear();
      G.cached.erase(std::next(it).base());
    } else {
      b = new Block{static_cast<char*>(aligned_alloc(512, n)), n, s, {}, {}};
      memset(b->ptr, 0xFF, n);  // reads as NaN or -1
    }
    G.stats[LIVE_BYTES] += n;
    return {b->ptr, b, free_device, dev};
  }
  void recordStream(const c10::DataPtr& p, Stream s) override {
    LOCK;
    if (p.get_deleter() != free_device) return;  // foreign pointers are skipped silently, as on CUDA
    auto* b = static_cast<Block*>(p.get_context());
    if (s.id() != b->stream) b->users.insert(s.id());
  }
  void copy_data(void* d, const void* s, size_t n) const override { memcpy(d, s, n); }
  bool initialized() override { return true; }
  void emptyCache(c10::MempoolId_t) override {}
  c10::CachingDeviceAllocator::DeviceStats getDeviceStats(DeviceIndex) override { return {}; }
  void resetAccumulatedStats(DeviceIndex) override {}
  void resetPeakStats(DeviceIndex) override {}
};
DeviceAlloc& device_alloc = *new DeviceAlloc;

// ---- pinned memory: torch's own caching host allocator, on our events ----
struct HostImpl : at::CachingHostAllocatorImpl<Stream, Mark> {
  void allocate_host_memory(size_t n, void** p) override {
    LOCK;
    TORCH_CHECK(!posix_memalign(p, 4096, n));
    memset(*p, 0xFF, n);
    G.pinned[static_cast<char*>(*p)] = n;
    G.stats[PINNED_BLOCKS]++;
  }
  void free_block(at::HostBlock<Stream>* b) override {
    LOCK;
    G.pinned.erase(static_cast<char*>(b->ptr_));
  }
  void record_stream(std::optional<std::vector<Mark>>& e, Stream s) override {
    LOCK;
    e->push_back(tail(s.id()));
  }
  bool query_event(Mark& m) override {
    LOCK;
    return reached(m);
  }
  Stream get_current_stream() const {
    LOCK;
    return wrap(cur_stream[cur_device]);
  }
  bool stream_is_capturing(Stream) const { return false; }
};
void free_host(void*);
auto& host_alloc = *new at::CachingHostAllocatorInterface<HostImpl, free_host>;
void free_host(void* ctx) { host_alloc.free(ctx); }
bool is_pinned(const void* v) {
  LOCK;
  auto* p = static_cast<const char*>(v);
  auto it = G.pinned.upper_bound(p);
  return it != G.pinned.begin() && (--it, p < it->first + it->second);
}

struct Guard final : c10::impl::DeviceGuardImplInterface {
  c10::DeviceType type() const override { return SIM; }
  Device getDevice() const override { return Device(SIM, cur_device); }
  void setDevice(Device d) const override { cur_device = index(d); }
  Device exchangeDevice(Device d) const override {
    auto old = getDevice();
    setDevice(d);
    return old;
  }
  void uncheckedSetDevice(Device d) const noexcept override {
    if (d.has_index()) cur_device = d.index();
  }
  DeviceIndex deviceCount() const noexcept override { return NDEV; }
  Stream getStream(Device d) const override {
    LOCK;
    return wrap(cur_stream[index(d)]);
  }
  Stream getDefaultStream(Device d) const override {
    LOCK;
    return wrap(index(d));
  }
  Stream getNewStream(Device d, int) const override {
    LOCK;
    G.queues.push_back({{}, 0, 0, index(d)});
    return wrap(G.queues.size() - 1);
  }
  Stream exchangeStream(Stream s) const override {
    LOCK;
    return wrap(std::exchange(cur_stream[s.device_index()], s.id()));
  }
  void record(void** e, const Stream& s, DeviceIndex, c10::EventFlag) const override {
    LOCK;
    if (!*e) *e = new Mark;
    *static_cast<Mark*>(*e) = tail(s.id());
  }
  void destroyEvent(void* e, DeviceIndex) const noexcept override { delete static_cast<Mark*>(e); }
  void block(void* e, const Stream& s) const override {
    LOCK;
    if (e) wait(s.id(), *static_cast<Mark*>(e));
  }
  bool queryEvent(void* e) const override {
    LOCK;
    return !e || reached(*static_cast<Mark*>(e));
  }
  bool queryStream(const Stream& s) const override {
    LOCK;
    return reached(tail(s.id()));
  }
  void synchronizeEvent(void* e) const override {
    LOCK;
    G.stats[HOST_SYNCS]++;
    if (e) run_to(*static_cast<Mark*>(e));
  }
  void synchronizeStream(const Stream& s) const override {
    LOCK;
    G.stats[HOST_SYNCS]++;
    run_to(tail(s.id()));
  }
  void synchronizeDevice(DeviceIndex d) const override {
    LOCK;
    G.stats[HOST_SYNCS]++;
    for (int64_t s = G.queues.size(); s--;)
      if (G.queues[s].device == (d < 0 ? cur_device : d)) run_to(tail(s));
  }
  void recordDataPtrOnStream(const c10::DataPtr& p, const Stream& s) const override { device_alloc.recordStream(p, s); }
};
struct Hooks final : at::PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  DeviceIndex deviceCount() const override { return NDEV; }
  DeviceIndex getCurrentDevice() const override { return cur_device; }
  bool isPinnedPtr(const void* p) const override { return is_pinned(p); }
  c10::Allocator* getPinnedMemoryAllocator() const override { return &host_alloc; }
};
const bool registered = [] {
  c10::SetAllocator(SIM, &device_alloc);
  at::setHostAllocator(SIM, &host_alloc);
  c10::impl::registerDeviceGuard(SIM, new Guard);
  at::RegisterPrivateUse1HooksInterface(new Hooks);
  return true;
}();

// ---- operators ----
using c10::IntArrayRef;
template <class T>
using opt = std::optional<T>;
const c10::DispatchKeySet KEYS(c10::DispatchKey::PrivateUse1);
Tensor empty(IntArrayRef size, opt<c10::ScalarType> t, opt<c10::Layout>, opt<Device> d, opt<bool> pin,
             opt<c10::MemoryFormat> f) {
  TORCH_CHECK(!pin.value_or(false), "Only dense CPU tensors can be pinned");
  c10::OptionalDeviceGuard g(d);
  return at::detail::empty_generic(size, &device_alloc, KEYS, c10::dtype_or_default(t), f);
}
Tensor empty_strided(IntArrayRef size, IntArrayRef stride, opt<c10::ScalarType> t, opt<c10::Layout>, opt<Device> d,
                     opt<bool>) {
  c10::OptionalDeviceGuard g(d);
  return at::detail::empty_strided_generic(size, stride, &device_alloc, KEYS, c10::dtype_or_default(t));
}
// A CPU tensor over the same bytes that does NOT keep them alive, like a pointer given to DMA.
Tensor raw(const Tensor& t) {
  auto r = at::from_blob(const_cast<void*>(t.const_data_ptr()), t.sizes(), t.strides(), at::TensorOptions(t.dtype()));
  r._set_conj(t.is_conj());
  r._set_neg(t.is_neg());
  return r;
}
Tensor copy_from(const Tensor& src, const Tensor& dst, bool non_blocking) {
  if (!dst.numel()) return dst;
  const Tensor held = dst;  // a tensor's second reference takes the GIL, which must not happen under our lock
  c10::InferenceMode no_autograd;
  Tensor s = raw(src), d = raw(dst);
  auto deferred = [&] {
    return [s, d] {
      c10::InferenceMode m;
      d.copy_(s);
    };
  };
  if (internal) {
    d.copy_(s);
    return dst;
  }
  int64_t q = cur_stream[(src.is_cpu() ? dst : src).get_device()];
  if (!src.is_cpu() && !dst.is_cpu()) {  // runs on the source's stream, fenced both ways
    LOCK;
    int64_t other = cur_stream[dst.get_device()];
    G.stats[D2D]++;
    if (other != q) wait(q, tail(other));
    push(q, deferred());
    if (other != q) wait(other, tail(q));
    return dst;
  }
  const Tensor& host = src.is_cpu() ? src : dst;
  // CUDA sends anything but a plain memcpy through a pageable temporary.
  bool direct = is_pinned(host.const_data_ptr()) && host.is_non_overlapping_and_dense();
  if (direct && non_blocking) {
    LOCK;
    host_alloc.record_event(const_cast<void*>(host.const_data_ptr()), host.storage().data_ptr().get_context(), wrap(q));
  }
  LOCK;
  G.stats[src.is_cpu() ? H2D : D2H]++;
  if (src.is_cpu() && !direct) {
    G.stats[H2D_PAGEABLE]++;
    s = s.clone();
  }  // staged before the call returns
  push(q, deferred());
  if (!non_blocking || (dst.is_cpu() && !direct)) {
    G.stats[HOST_SYNCS]++;
    run_to(tail(q));
  }
  return dst;
}
Tensor copy_from_and_resize(const Tensor& src, const Tensor& dst) {
  if (dst.sizes() != src.sizes()) dst.resize_(src.sizes());
  return copy_from(src, dst, false);
}
void record_stream(Tensor& t, Stream s) { device_alloc.recordStream(t.storage().data_ptr(), s); }

void metadata_only(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  c10::OptionalDeviceGuard g(torch::jit::peek(*stack, 0, op.schema().arguments().size()).toTensor().device());
  op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), stack);
}
void compute(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const auto& name = op.schema().name();
  bool cpu_indices_ok = name.find("aten::index") == 0 || name == "aten::_index_put_impl_";
  opt<Device> dev, other;
  auto see = [&](const c10::IValue& v) {
    if (!v.isTensor() || !v.toTensor().defined()) return;
    const auto& t = v.toTensor();
    if (t.is_cpu()) {
      if (t.dim() && !cpu_indices_ok) other = t.device();
    } else if (!dev)
      dev = t.device();
    else if (*dev != t.device())
      other = t.device();
  };
  for (const auto& v : torch::jit::last(*stack, op.schema().arguments().size())) {
    if (v.isList())
      for (const auto& e : v.toListRef()) see(e);
    else
      see(v);
  }
  TORCH_CHECK(!dev || !other, "Expected all tensors to be on the same device, but found ", *dev, " and ", *other,
              " in ", name);
  c10::OptionalDeviceGuard g(dev);
  {
    LOCK;
    run_to(tail(cur_stream[cur_device]));
    if (name == "aten::_local_scalar_dense") G.stats[HOST_SYNCS]++;
  }
  Internal inside;
  at::native::cpu_fallback(op, stack, /*error_on_views=*/true);
}
using Fn = torch::CppFunction;
TORCH_LIBRARY_IMPL(aten, PrivateUse1, m) {
  m.impl("empty.memory_format", empty);
  m.impl("empty_strided", empty_strided);
  m.impl("_copy_from", copy_from);
  m.impl("_copy_from_and_resize", copy_from_and_resize);
  m.impl("record_stream", record_stream);
  for (auto n : {"as_strided", "view", "_reshape_alias", "unfold", "view_as_real", "view_as_complex", "resize_",
                 "set_.source_Storage", "set_.source_Storage_storage_offset", "set_.source_Tensor", "is_set_to"})
    m.impl(n, Fn::makeFromBoxedFunction<metadata_only>());
  for (auto n : {"convolution", "convolution_backward"}) m.impl(n, Fn::makeFromBoxedFunction<compute>());
}
TORCH_LIBRARY_IMPL(_, PrivateUse1, m) { m.fallback(Fn::makeFromBoxedFunction<compute>()); }
TORCH_LIBRARY_IMPL(_, AutocastPrivateUse1, m) { m.fallback(Fn::makeFallthrough()); }
}  // namespace

extern "C" int64_t sim_stat(int i) {
  LOCK;
  return G.stats[i];
}
extern "C" void sim_eager_side_streams(int on) {
  LOCK;
  G.eager_side = on;
}
extern "C" void sim_reset() {  // finish all work, then drop the cached device blocks
  LOCK;
  for (size_t s = 0; s < G.queues.size(); s++) run_to(tail(s));
  for (auto* b : G.cached) {
    free(b->ptr);
    delete b;
  }
  G.cached.clear();
  std::fill(G.stats, G.stats + LIVE_BYTES, 0);
  G.eager_side = false;
}
