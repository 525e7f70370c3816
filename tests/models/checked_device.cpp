#include "tests/models/checked_device.h"

#include <chrono>
#include <map>
#include <set>
#include <stdexcept>
#include <thread>

#include "kernels/block_selection.h"
#include "kernels/compressor.h"
#include "kernels/delta.h"
#include "kernels/experts.h"
#include "kernels/gated_streams.h"
#include "kernels/port.h"
#include "kernels/streams.h"

namespace tessera::test {
namespace {

void expect(bool is_own) {
  if (!is_own) throw std::logic_error("an op was given what belongs to another device");
}

void count_down(std::atomic<int>& left, const char* failure) {
  if (left <= 0) return;
  if (--left == 0) throw std::runtime_error(failure);
}

void notice_loss(const Faults& faults) {
  if (faults.lost) throw std::runtime_error("the device has broken");
}

// What one device has made.
class Register {
 public:
  Buffer add(Buffer buffer, size_t bytes) {
    const auto start = reinterpret_cast<uintptr_t>(buffer.get());
    ends_[start] = start + bytes;
    return kept_.emplace_back(std::move(buffer));  // So that no other device gets its address.
  }

  template <class Object>
  std::unique_ptr<Object> add(std::unique_ptr<Object> object) {
    objects_.insert(object.get());
    return object;
  }

  template <class... Arguments>
  void check(const Arguments&... arguments) const {
    (own(arguments), ...);
  }

 private:
  void own(const void* pointer) const {
    if (pointer == nullptr) return;
    const auto address = reinterpret_cast<uintptr_t>(pointer);
    const auto after = ends_.upper_bound(address);
    expect(after != ends_.begin() && address <= std::prev(after)->second);
  }
  void own(const Matrix& x) const { expect(objects_.contains(&x)); }
  void own(const Batch& x) const { expect(objects_.contains(&x)); }
  void own(const Experts& x) const { expect(objects_.contains(&x)); }

  void own(const Tensor& x) const { own(x.data); }
  void own(const Slice& x) const { own(x.data); }
  void own(const Operand& x) const { own(x.data); }
  void own(const Norm& x) const { own(x.weight); }
  void own(const Residual& x) const { check(x.stream, x.branch, x.norm); }
  void own(const Normed& x) const { check(x.x, x.norm, x.room, x.from); }
  void own(const KvLayer& x) const { check(x.keys, x.values); }
  void own(const HeadTransform& x) const {
    check(x.bias, x.q_norm, x.k_norm, x.v_norm, x.frequencies);
  }
  void own(const AttentionOptions& x) const {
    check(x.sinks, x.selected.cache, x.selected.rows, x.selected.counts, x.turns);
  }
  void own(const Router& x) const {
    check(*x.matrix, x.bias, x.expert_scales, x.table, x.tokens, x.chosen);
  }
  void own(const Routes& x) const { check(x.experts, x.weights); }
  void own(const Streams& x) const { check(x.values, x.gates, x.branch); }
  void own(const Mixer& x) const { check(x.projection, x.base, x.scale); }
  void own(const GatedMixer& x) const { check(x.norm, *x.down, *x.up); }
  void own(const NgramLayer& x) const {
    check(x.key, x.value, x.key_norm, x.query_norm, x.convolution_norm, x.kernel, x.state.data);
  }
  void own(const KeyInputs& x) const {
    check(x.latent, x.latent_norm, x.normed_latent, x.row, x.row_norm, x.turns, x.window);
    for (const auto& [compressor, values, gates, state, cache] : x.compressions)
      check(compressor.bias, compressor.norm, compressor.frequencies, values, gates, state.data,
            cache);
  }
  void own(const QueryInputs& x) const {
    check(x.turns, x.heads, x.queries, x.index_heads, x.index_queries);
  }
  void own(const Indexer& x) const { check(x.queries, x.weights, x.cache); }
  void own(const DeltaNet& x) const { check(x.conv, x.decay_rate, x.decay_bias, x.norm); }
  void own(const DeltaInputs& x) const { check(x.qkv, x.z, x.alpha, x.beta); }
  void own(const BlockIndexer& x) const { check(x.query_norm, x.key_norm, x.frequencies); }

  std::map<uintptr_t, uintptr_t> ends_;
  std::vector<Buffer> kept_;
  std::set<const void*> objects_;
};

// Two cards could not be timed against each other, and an event that was never recorded orders
// nothing.
class CheckedEvent final : public Event {
 public:
  CheckedEvent(std::unique_ptr<Event> event, const Register& owner, const Faults& faults)
      : event_(std::move(event)), owner_(owner), faults_(faults) {}

  bool belongs_to(const Register& device) const { return &owner_ == &device; }
  const Event& recorded() const {
    if (!recorded_) throw std::logic_error("an event was used before it was recorded");
    notice_loss(faults_);
    return *event_;
  }

  void record() override {
    event_->record();
    recorded_ = true;
  }
  bool done() const override { return recorded().done(); }
  void wait() const override { recorded().wait(); }
  double seconds_since(const Event& earlier) const override {
    const auto& start = dynamic_cast<const CheckedEvent&>(earlier);
    expect(start.belongs_to(owner_));
    return recorded().seconds_since(start.recorded());
  }

 private:
  std::unique_ptr<Event> event_;
  const Register& owner_;
  const Faults& faults_;
  std::atomic<bool> recorded_ = false;
};

class CheckedPort final : public Port {
 public:
  CheckedPort(std::unique_ptr<Port> port, const Register& made, std::function<void()> delay)
      : port_(std::move(port)), made_(made), delay_(std::move(delay)) {}

  void await(const Event& event) override {
    const auto& other = dynamic_cast<const CheckedEvent&>(event);
    if (other.belongs_to(made_)) throw std::logic_error("a device waited for its own event");
    port_->await(other.recorded());
    delay_();
  }
  void fetch(void* to, const void* from, size_t bytes) override {
    made_.check(to);
    port_->fetch(to, from, bytes);
  }
  void deposit(void* to, const void* from, size_t bytes) override {
    made_.check(from);
    delay_();
    port_->deposit(to, from, bytes);
  }
  bool connect(const Port& peer) override { return port_->connect(*of(peer).port_); }
  void push(const Port& peer, void* to, const void* from, size_t bytes) override {
    made_.check(from);
    of(peer).made_.check(to);
    delay_();
    port_->push(*of(peer).port_, to, from, bytes);
  }

 private:
  static const CheckedPort& of(const Port& port) { return dynamic_cast<const CheckedPort&>(port); }

  std::unique_ptr<Port> port_;
  const Register& made_;
  std::function<void()> delay_;
};

class CheckedDevice final : public Device,
                            ExpertOps,
                            StreamOps,
                            GatedStreamOps,
                            CompressorOps,
                            DeltaOps,
                            BlockOps {
 public:
  CheckedDevice(std::unique_ptr<Device> device, Faults& faults)
      : device_(std::move(device)), faults_(faults), ballast_(device_->allocate(kBallastBytes)) {}

  const DeviceInfo& info() const override { return device_->info(); }
  size_t free_memory() const override { return device_->free_memory(); }
  Trace take_trace() override { return device_->take_trace(); }

  Buffer allocate(size_t bytes) override { return made_.add(allocating().allocate(bytes), bytes); }
  Buffer allocate_host(size_t bytes) override { return allocating().allocate_host(bytes); }
  std::unique_ptr<Event> create_event(Timing timing) override {
    return std::make_unique<CheckedEvent>(allocating().create_event(timing), made_, faults_);
  }
  std::unique_ptr<Port> open_port() override {
    return std::make_unique<CheckedPort>(device_->open_port(), made_, [this] { late(); });
  }
  std::unique_ptr<Batch> create_batch(HeadShape shape, BatchLimits limits) override {
    return made_.add(allocating().create_batch(shape, limits));
  }
  std::unique_ptr<Matrix> load_matrix(std::span<const HostMatrix> parts) override {
    return made_.add(allocating().load_matrix(parts));
  }
  std::unique_ptr<Matrix> load_gated(const HostMatrix& gate, const HostMatrix& up,
                                     Activation activation) override {
    return made_.add(allocating().load_gated(gate, up, activation));
  }
  std::unique_ptr<Matrix> load_diagonal(const HostMatrix& rows, int blocks) override {
    return made_.add(allocating().load_diagonal(rows, blocks));
  }
  std::unique_ptr<Experts> load(std::span<const HostExpert> experts, int used,
                                Activation activation) override {
    return made_.add(allocating().experts().load(experts, used, activation));
  }
  void reserve(int rows) override { allocating().reserve(rows); }
  size_t operand_bytes(int rows, int cols) const override {
    return device_->operand_bytes(rows, cols);
  }

  void upload(void* to, const void* from, size_t bytes) override {
    late(to).upload(to, from, bytes);
  }
  void download(void* to, const void* from, size_t bytes) override {
    late(from).download(to, from, bytes);
  }
  void copy(void* to, const void* from, size_t bytes) override {
    late(to, from).copy(to, from, bytes);
  }
  void zero(void* to, size_t bytes) override { on(to).zero(to, bytes); }
  void synchronize() override {
    device_->synchronize();
    notice_loss(faults_);
  }
  void replay(uint64_t key, const std::function<void()>& ops) override { late().replay(key, ops); }
  void unrecorded(const std::function<void()>& work) override { device_->unrecorded(work); }

  ExpertOps& experts() override { return *this; }
  StreamOps& streams() override { return *this; }
  CompressorOps& compressor() override { return *this; }
  DeltaOps& delta() override { return *this; }
  BlockOps& blocks() override { return *this; }

  void embed(const Matrix& table, const Token* tokens, const Token* chosen, float scale,
             Tensor out) override {
    ++faults_.embeddings;
    on(table, tokens, chosen, out).embed(table, tokens, chosen, scale, out);
  }
  void gather_rows(Tensor x, const int32_t* rows, Tensor out) override {
    on(x, rows, out).gather_rows(x, rows, out);
  }
  void rms_norm(Tensor x, Norm norm, Operand out) override {
    on(x, norm, out).rms_norm(x, norm, out);
  }
  void add_normed(const Residual& sum, Tensor out) override { on(sum, out).add_normed(sum, out); }
  void activate(Tensor gate, Slice up, Activation activation, Operand out) override {
    on(gate, up, out).activate(gate, up, activation, out);
  }
  void gate(Operand x, Slice gates) override { on(x, gates).gate(x, gates); }
  void soft_cap(Tensor x, float cap) override { on(x).soft_cap(x, cap); }
  void normalise(const Normed& x) override { on(x).normalise(x); }
  void to_operand(Tensor x, Operand out) override { on(x, out).to_operand(x, out); }
  void from_operand(Operand x, Tensor out) override { on(x, out).from_operand(x, out); }
  void linear(Operand x, const Matrix& w, Tensor out, Write write) override {
    on(x, w, out).linear(x, w, out, write);
  }
  void gated_linear(Operand x, const Matrix& w, Operand out) override {
    on(x, w, out).gated_linear(x, w, out);
  }
  void normed_linear(const Normed& x, const Matrix& w, Tensor out) override {
    on(x, w, out).normed_linear(x, w, out);
  }
  void normed_gated_linear(const Normed& x, const Matrix& w, Operand out) override {
    on(x, w, out).normed_gated_linear(x, w, out);
  }
  void rotate_and_cache(Slice qkv, const HeadTransform& transform, const Batch& batch,
                        KvLayer cache, Operand queries) override {
    on(qkv, transform, batch, cache, queries)
        .rotate_and_cache(qkv, transform, batch, cache, queries);
  }
  void attention(Operand queries, const AttentionOptions& options, const Batch& batch,
                 KvLayer cache, Operand out) override {
    on(queries, options, batch, cache, out).attention(queries, options, batch, cache, out);
  }
  void rotate_and_attend(Slice qkv, const HeadTransform& transform, const AttentionOptions& options,
                         const Batch& batch, KvLayer cache, Operand queries, Operand out) override {
    on(qkv, transform, options, batch, cache, queries, out)
        .rotate_and_attend(qkv, transform, options, batch, cache, queries, out);
  }
  void sample(Tensor logits, const SampleRow* rows, SampleResult* results) override {
    late(logits, rows, results).sample(logits, rows, results);
  }

  void route(const Normed& x, const Router& router, Routes out) override {
    late(x, router, out).experts().route(x, router, out);
  }
  void mix(const Normed& x, const Experts& experts, Routes routes, Tensor out,
           Write write) override {
    late(x, experts, routes, out).experts().mix(x, experts, routes, out, write);
  }
  void route_and_mix(const Normed& for_router, const Router& router, const Normed& x,
                     const Experts& experts, Tensor out, Write write) override {
    on(for_router, router, x, experts, out)
        .experts()
        .route_and_mix(for_router, router, x, experts, out, write);
  }

  void mix(const Streams& streams, const Mixer& mixer, Norm norm, Operand out) override {
    on(streams, mixer, norm, out).streams().mix(streams, mixer, norm, out);
  }
  void merge(const Streams& streams, const Mixer& mixer, Tensor out) override {
    on(streams, mixer, out).streams().merge(streams, mixer, out);
  }

  GatedStreamOps& gated() override { return *this; }
  size_t room_bytes(int rows, int width, int rank) const override {
    return device_->streams().gated().room_bytes(rows, width, rank);
  }
  void mix(const Streams& streams, const GatedMixer& mixer, void* room, Operand out) override {
    on(streams, mixer, room, out).streams().gated().mix(streams, mixer, room, out);
  }
  void merge(const Streams& streams, const GatedMixer& mixer, void* room, Tensor out) override {
    on(streams, mixer, room, out).streams().gated().merge(streams, mixer, room, out);
  }
  void add_ngrams(const Streams& streams, const NgramLayer& layer, const Batch& batch,
                  void* room) override {
    on(streams, layer, batch, room).streams().gated().add_ngrams(streams, layer, batch, room);
  }

  void find_turns(const float* frequencies, const Batch& batch, Tensor turns) override {
    on(frequencies, batch, turns).compressor().find_turns(frequencies, batch, turns);
  }
  void cache_keys(const KeyInputs& inputs, const Batch& batch) override {
    on(inputs, batch).compressor().cache_keys(inputs, batch);
  }
  void rotate_queries(const QueryInputs& inputs) override {
    on(inputs).compressor().rotate_queries(inputs);
  }
  void select(const Indexer& indexer, const Batch& batch, int32_t* rows, int32_t* counts) override {
    on(indexer, batch, rows, counts).compressor().select(indexer, batch, rows, counts);
  }

  size_t room_bytes(DeltaShape shape, int rows, int spans) const override {
    return device_->delta().room_bytes(shape, rows, spans);
  }
  void run(const DeltaNet& net, const DeltaInputs& inputs, StateLayer state, const Batch& batch,
           void* room, Operand out) override {
    on(net, inputs, state.data, batch, room, out).delta().run(net, inputs, state, batch, room, out);
  }

  void pool_keys(const BlockIndexer& indexer, Slice raw_keys, const Batch& batch, StateLayer state,
                 KvLayer pooled) override {
    on(indexer, raw_keys, batch, state.data, pooled)
        .blocks()
        .pool_keys(indexer, raw_keys, batch, state, pooled);
  }
  SelectedKeys select(const BlockIndexer& indexer, Slice raw_queries, const Batch& batch,
                      KvLayer pooled, KvLayer cache, void* room) override {
    return on(indexer, raw_queries, batch, pooled, cache, room)
        .blocks()
        .select(indexer, raw_queries, batch, pooled, cache, room);
  }
  void prepare(const ChosenBlocks& chosen, const Batch& batch, int32_t* rows,
               int32_t* counts) override {
    on(chosen.blocks, chosen.counts, batch, rows, counts)
        .blocks()
        .prepare(chosen, batch, rows, counts);
  }

 private:
  static constexpr size_t kBallastBytes = size_t{1} << 29;

  Device& allocating() {
    count_down(faults_.allocations_to_fail, "the device is out of memory");
    return *device_;
  }

  template <class... Arguments>
  Device& on(const Arguments&... arguments) {
    made_.check(arguments...);
    faults_.paused.wait(true);
    count_down(faults_.ops_to_fail, "the device has broken");
    return *device_;
  }

  // A GPU's delay is in its queue, so that the thread runs ahead of it.
  template <class... Arguments>
  Device& late(const Arguments&... arguments) {
    if (faults_.slow && info().name == "cpu")
      std::this_thread::sleep_for(std::chrono::microseconds(300));
    for (int i = 0; faults_.slow && info().name != "cpu" && i < 4; ++i)
      device_->zero(ballast_.get(), kBallastBytes);
    return on(arguments...);
  }

  std::unique_ptr<Device> device_;
  Faults& faults_;
  Buffer ballast_;
  Register made_;
};

}  // namespace

std::vector<std::unique_ptr<Device>> open_checked(const std::vector<std::string>& names,
                                                  std::span<Faults> faults) {
  std::vector<std::unique_ptr<Device>> devices(names.size());
  for (size_t i = 0; i < names.size(); ++i)
    devices[i] = std::make_unique<CheckedDevice>(open_device(names[i], {.threads = 1}), faults[i]);
  return devices;
}

std::vector<std::vector<std::string>> device_pairs() {
  std::vector<std::vector<std::string>> pairs = {{"cpu", "cpu"}};
  const std::vector<std::string> all = device_names();
  if (all.size() == 1) return pairs;
  for (const std::string& second : all) pairs.push_back({all.front(), second});
  pairs.push_back({"cpu", all.front()});
  return pairs;
}

}  // namespace tessera::test
