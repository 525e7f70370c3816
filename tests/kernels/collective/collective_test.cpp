// The collectives of tensor parallelism, with ranks that are logical devices.
#include <doctest/doctest.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <future>

#include "kernels/collective/rank_group.h"
#include "kernels/device/device_wrapper.h"
#include "tests/kernels/inputs.h"

namespace tessera::test {
namespace {

using Floats = std::vector<float>;

constexpr int kMostRows = 1100;  // Three chunks of prefill, and every lane twice.
constexpr int kCols = 132;

class Ranks {
 public:
  Ranks(const std::string& name, int count, RankGroup::Options options) {
    std::vector<Device*> members(count);
    for (Device*& member : members)
      member = devices_.emplace_back(open_device(name, {.threads = 1})).get();
    options.rows = kMostRows;
    options.cols = kCols;
    group_ = std::make_unique<RankGroup>(members, options);
    for (Device* member : members)
      outputs_.push_back(member->allocate(sizeof(float) * kMostRows * kCols));
  }

  RankGroup& group() { return *group_; }

  // Each rank's `out`, which first holds `before`, after work(rank, out) on a thread of its own.
  // scratch() holds its entry of `inputs`.
  template <class Work>
  std::vector<Floats> run(const std::vector<Floats>& inputs, const Floats& before, Work work) {
    std::vector<std::future<Floats>> running(devices_.size());
    for (size_t i = 0; i < running.size(); ++i)
      running[i] = std::async(std::launch::async, [&, i] {
        Device& device = *devices_[i];
        const Tensor out{static_cast<float*>(outputs_[i].get()),
                         static_cast<int>(before.size()) / kCols, kCols};
        Rank& rank = group_->rank(i);
        device.upload(rank.scratch(1, 1).data, inputs[i].data(), sizeof(float) * inputs[i].size());
        device.upload(out.data, before.data(), sizeof(float) * before.size());
        work(rank, out);
        Floats after(before.size());
        device.download(after.data(), out.data, sizeof(float) * after.size());
        device.synchronize();
        return after;
      });
    std::vector<Floats> results(running.size());
    std::ranges::transform(running, results.begin(), &std::future<Floats>::get);
    return results;
  }

 private:
  std::vector<std::unique_ptr<Device>> devices_;
  std::unique_ptr<RankGroup> group_;
  std::vector<Buffer> outputs_;
};

void check_all_reduce(Ranks& ranks, int count, int rows, Phase phase, Write write) {
  Random random(rows);
  const size_t size = size_t{kCols} * rows;
  std::vector<Floats> terms(count);
  for (Floats& term : terms) term = random.normals(size);
  const Floats before = write == Write::kAdd ? random.normals(size) : Floats(size, NAN);
  const std::vector<Floats> sums =
      ranks.run(terms, before, [&](Rank& rank, Tensor out) { rank.all_reduce(out, write, phase); });
  // On a GPU, prefill's terms cross in f16.
  const double tolerance = phase == Phase::kDecode ? 0x1p-21 : 0x1p-10;
  size_t wrong = 0;
  for (size_t i = 0; i < size; ++i) {
    double sum = write == Write::kAdd ? before[i] : 0, magnitude = std::abs(sum) + 1;
    for (const Floats& term : terms) sum += term[i], magnitude += std::abs(term[i]);
    wrong += std::abs(sums[0][i] - sum) <= tolerance * magnitude ? 0 : 1;
  }
  CHECK(wrong == 0);
  CHECK(std::ranges::count(sums, sums[0]) == count);
}

TEST_SUITE_BEGIN("collective");

TEST_CASE("all-reduce gives every rank the same sums, which match float64") {
  for (const std::string& name : device_names())
    for (const int count : {2, 3}) {
      Ranks ranks(name, count, {.staged = count == 2});
      for (const Phase phase : {Phase::kDecode, Phase::kPrefill})
        for (const int rows : {1, 9, 1, kMostRows, 8}) {
          CAPTURE(name);
          CAPTURE(rows);
          check_all_reduce(ranks, count, rows, phase, rows % 2 == 0 ? Write::kAdd : Write::kStore);
        }
      CHECK(!ranks.group().has_failed());
    }
}

TEST_CASE("all-gather joins unequal parts, and empty ones") {
  constexpr int kRows = 37;
  const std::vector<int> cuts = {0, 100, kCols, kCols};
  Floats whole(size_t{kRows} * kCols);
  std::vector<Floats> parts(3);
  for (size_t i = 0; i < whole.size(); ++i)
    parts[i % kCols < 100 ? 0 : 1].push_back(whole[i] = static_cast<float>(i));
  parts[2] = {NAN};
  for (const std::string& name : device_names()) {
    Ranks ranks(name, 3, {});
    const auto gather = [&](Rank& rank, Tensor out) { rank.all_gather(cuts, out); };
    CHECK(ranks.run(parts, Floats(whole.size(), NAN), gather) == std::vector(3, whole));
  }
}

TEST_CASE("a rank that stalls is given up on, by its peer's thread and by its kernel") {
  const Floats row(kCols, 1);
  for (const std::string& name : device_names()) {
    const RankGroup::Options impatient{.patience = std::chrono::milliseconds(500)};
    const auto only_the_first = [](Rank& rank, Tensor out) {
      if (rank.index() == 0) rank.all_reduce(out, Write::kStore, Phase::kDecode);
    };
    CHECK_THROWS_WITH(Ranks(name, 2, impatient).run({row, row}, row, only_the_first), kRankStalled);

    const auto device = open_device(name, {.threads = 1});
    const Buffer failed = device->allocate_host(sizeof(uint32_t));
    const Buffer silent = device->allocate(Mailboxes::kBytes),
                 unread = device->allocate(Mailboxes::kBytes);
    const Buffer on_device = device->allocate(sizeof(Mailboxes));
    auto* const words = static_cast<uint32_t*>(silent.get());
    auto* const other = static_cast<uint32_t*>(unread.get());
    const Mailboxes boxes{
        0, 2, {nullptr, other}, {nullptr, words}, 1000, new (failed.get()) uint32_t(0)};
    device->zero(words, Mailboxes::kBytes);
    device->upload(on_device.get(), &boxes, sizeof boxes);
    const Buffer values = device->allocate(sizeof(float) * kCols);
    const Tensor x{static_cast<float*>(values.get()), 1, kCols};
    device->upload(x.data, row.data(), sizeof(float) * kCols);
    device->run(AllReduceOp{static_cast<Mailboxes*>(on_device.get()), x, x});
    device->synchronize();
    CHECK(*boxes.failed == 1);
  }
}

// It reports success for every peer copy, and drops those longer than `longest`.
class LossyDevice final : public DeviceWrapper {
 public:
  explicit LossyDevice(size_t longest)
      : DeviceWrapper(open_device("cpu", {.threads = 1})), longest_(longest) {}

  std::unique_ptr<Port> open_port() override { return std::make_unique<LossyPort>(longest_); }

 private:
  struct LossyPort final : Port {
    explicit LossyPort(size_t most) : longest(most) {}

    void await(const Event& /*event*/) override {}
    void fetch(void* to, const void* from, size_t bytes) override { std::memcpy(to, from, bytes); }
    void deposit(void* to, const void* from, size_t bytes) override { fetch(to, from, bytes); }
    bool connect(const Port& /*peer*/) override { return true; }
    void push(const Port& /*peer*/, void* to, const void* from, size_t bytes) override {
      if (bytes <= longest) fetch(to, from, bytes);
    }

    size_t longest;
  };

  size_t longest_;
};

TEST_CASE("a link whose peer copies are lost, either way, goes through the host") {
  for (const auto& [there, back] :
       {std::pair(SIZE_MAX, SIZE_MAX), {0, SIZE_MAX}, {SIZE_MAX, 4096}}) {
    LossyDevice first(there), second(back);
    Link link(first, second, {.bytes = sizeof(int)});
    CHECK(link.is_direct() == (there == back));
    int sent = 7, received = 0;
    link.send(std::array{Piece{&sent, sizeof sent}});
    link.receive(std::array{Piece{&received, sizeof received}});
    CHECK(received == 7);
  }
}

TEST_SUITE_END();

}  // namespace
}  // namespace tessera::test
