#include "tests/runtime/checked_device.h"

#include <chrono>
#include <map>
#include <set>
#include <stdexcept>
#include <thread>

#include "kernels/device/device_wrapper.h"
#include "tests/runtime/fields.h"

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
  void own(const Matrix* x) const { own(*x); }
  void own(const decltype(AllGatherOp::cuts)& /*numbers*/) const {}
  void own(std::span<const Compression> all) const {
    for (const Compression& x : all) own(x);
  }

  // An op, or a struct of its arguments. Numbers and enums belong to no device.
  template <class Value>
    requires std::is_aggregate_v<Value> || std::is_arithmetic_v<Value> || std::is_enum_v<Value>
  void own(const Value& x) const {
    if constexpr (std::is_aggregate_v<Value>)
      with_fields(x, [this](const auto&... fields) { this->check(fields...); });
  }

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

// Its events have a Register of their own, since the device may wait for them.
class CheckedCopyStream final : public CopyStream {
 public:
  CheckedCopyStream(std::unique_ptr<CopyStream> stream, const Register& made, const Faults& faults)
      : stream_(std::move(stream)), made_(made), faults_(faults) {}

  std::unique_ptr<Event> create_event(Timing timing) override {
    return std::make_unique<CheckedEvent>(stream_->create_event(timing), own_, faults_);
  }
  void await(const Event& event) override {
    stream_->await(dynamic_cast<const CheckedEvent&>(event).recorded());
  }
  void fetch(void* to, const void* from, size_t bytes) override {
    made_.check(to);
    stream_->fetch(to, from, bytes);
  }
  void deposit(void* to, const void* from, size_t bytes) override {
    made_.check(from);
    stream_->deposit(to, from, bytes);
  }

 private:
  std::unique_ptr<CopyStream> stream_;
  const Register& made_;
  Register own_;
  const Faults& faults_;
};

class CheckedDevice final : public DeviceWrapper {
 public:
  CheckedDevice(std::unique_ptr<Device> device, Faults& faults)
      : DeviceWrapper(std::move(device)),
        faults_(faults),
        ballast_(device_->allocate(kBallastBytes)) {}

  Buffer allocate(size_t bytes) override { return made_.add(allocating().allocate(bytes), bytes); }
  Buffer allocate_host(size_t bytes) override { return allocating().allocate_host(bytes); }
  std::unique_ptr<Event> create_event(Timing timing) override {
    return std::make_unique<CheckedEvent>(allocating().create_event(timing), made_, faults_);
  }
  std::unique_ptr<Port> open_port() override {
    return std::make_unique<CheckedPort>(device_->open_port(), made_, [this] { late(); });
  }
  std::unique_ptr<CopyStream> open_copy_stream() override {
    return std::make_unique<CheckedCopyStream>(device_->open_copy_stream(), made_, faults_);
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
  std::unique_ptr<Experts> load_experts(std::span<const HostExpert> experts, int top_k,
                                        Activation activation) override {
    return made_.add(allocating().load_experts(experts, top_k, activation));
  }
  void reserve(int rows) override { allocating().reserve(rows); }

  void run(const Op& op) override {
    if (std::holds_alternative<EmbedOp>(op)) ++faults_.embeddings;
    // These are next to a transfer between devices.
    const bool delayed = std::holds_alternative<SampleOp>(op) ||
                         std::holds_alternative<MoeRouteOp>(op) ||
                         std::holds_alternative<MoeExpertsOp>(op);
    std::visit([&](const auto& own) { (delayed ? late(own) : on(own)).run(op); }, op);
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

  // A GPU's delay is in its stream, so that the thread runs ahead of it.
  template <class... Arguments>
  Device& late(const Arguments&... arguments) {
    if (faults_.slow && info().name == "cpu")
      std::this_thread::sleep_for(std::chrono::microseconds(300));
    for (int i = 0; faults_.slow && info().name != "cpu" && i < 4; ++i)
      device_->zero(ballast_.get(), kBallastBytes);
    return on(arguments...);
  }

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
