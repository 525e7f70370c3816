// The phase in which each op runs, and the graphs that are replayed. Few of the CPU's kernels
// differ by phase, so its results would not show a mistake in either.
#include <doctest/doctest.h>

#include <algorithm>
#include <numeric>
#include <set>
#include <string_view>
#include <utility>
#include <variant>

#include "kernels/device/device_wrapper.h"
#include "runtime/load.h"
#include "tests/models/tiny_deepseek4.h"
#include "tests/models/tiny_gemma4.h"

namespace tessera::test {
namespace {

using Ops = std::vector<std::pair<std::string_view, Phase>>;

// A CPU under any name, so that it can pass for a GPU.
class Recorder final : public DeviceWrapper {
 public:
  explicit Recorder(const std::string& name)
      : DeviceWrapper(open_device("cpu", {.threads = 1})), info_(device_->info()) {
    info_.name = name;
  }

  const DeviceInfo& info() const override { return info_; }
  size_t free_memory() const override { return size_t{1} << 30; }
  void set_phase(Phase phase) override { device_->set_phase(phase_ = phase); }
  void run(const Op& op) override {
    if (!std::holds_alternative<GatherRowsOp>(op))
      ops.emplace_back(std::visit([](const auto& own) { return own.kName; }, op), phase_);
    device_->run(op);
  }
  void replay(uint64_t key, const std::function<void()>& work) override {
    graphs.insert(key);
    work();
  }

  Ops ops;  // Without the exit's gathers, which only copy.
  std::set<uint64_t> graphs;

 private:
  DeviceInfo info_;
  Phase phase_ = Phase::kPrefill;
};

struct Rig {
  Rig(const ModelFiles& files, const std::vector<std::string>& names, RunnerOptions options) {
    std::vector<std::unique_ptr<Device>> owned;
    for (const std::string& name : names) {
      auto device = std::make_unique<Recorder>(name);
      devices.push_back(device.get());
      owned.push_back(std::move(device));
    }
    options.pool_tokens = 32 * kPageTokens;
    options.step_tokens = 32;
    runner = load_model(files, std::move(owned), options).runner;
  }

  // Runs `span` with `tokens` tokens in each of the first `slots`. Gives the last device's ops.
  Ops run(StepSpan span, int tokens, int slots = 1) const {
    const std::vector<Token> text(tokens, 7);
    std::vector<int32_t> pages(slots);
    std::iota(pages.begin(), pages.end(), 0);
    span.tokens = text;
    span.sample = true;
    std::vector<StepSpan> spans;
    for (; span.slot < slots; ++span.slot) {
      runner->start(span.slot, {}, {});
      span.pages = span.window_pages = std::span(pages).subspan(span.slot, 1);
      spans.push_back(span);
    }
    devices.back()->ops.clear();
    runner->launch(spans);
    CHECK(std::ssize(runner->collect().samples) == slots);
    return devices.back()->ops;
  }

  std::vector<Recorder*> devices;
  std::unique_ptr<Runner> runner;
};

bool all_in(Phase phase, const Ops& ops) {
  return std::ranges::count(ops, phase, &Ops::value_type::second) == std::ssize(ops);
}

void check_phases(const Rig& rig) {
  const Ops chunk = rig.run({}, 5);
  REQUIRE(!chunk.empty());
  CHECK(chunk.front().second == Phase::kPrefill);
  CHECK(chunk.back().second == Phase::kDecode);
  CHECK(std::ranges::is_sorted(chunk, {}, &Ops::value_type::second));
  CHECK((rig.run({}, 1) == chunk));
  CHECK(rig.devices.front()->graphs.empty());
  for (const int tokens : {1, 5}) {
    CHECK(all_in(Phase::kPrefill, rig.run({.scoring = true}, tokens)));
    CHECK(all_in(Phase::kDecode, rig.run({.phase = Phase::kDecode}, tokens)));
  }
}

TEST_CASE("a prefill chunk of any length turns to decode at the same op, unless it is scored") {
  check_phases(Rig(TinyModel().save(), {"cpu"}, {}));
  check_phases(Rig(TinyGemma().save(), {"cpu"}, {}));
  for (const SplitMode mode : {SplitMode::kLayer, SplitMode::kExpert})
    check_phases(Rig(TinyDeepSeek().save(), {"cpu", "cpu"}, {.split = mode, .shares = {1, 1}}));
}

TEST_CASE("every graph is captured at start-up, also when the CPU has part of the model") {
  constexpr int kSlots = 20;
  const std::set<uint64_t> buckets = {1, 2, 3, 4, 5, 6, 7, 8, 16, kSlots};
  for (const std::vector<std::string>& names :
       {std::vector<std::string>{"gpu:0"}, std::vector<std::string>{"gpu:0", "cpu"}}) {
    const bool padded = names.size() == 1;
    const Rig rig(TinyModel().save(), names,
                  {.slots = kSlots,
                   .gpu_layers = padded ? std::nullopt : std::optional(1),
                   .fit_target_mib = 0});
    std::set<uint64_t>& graphs = rig.devices.front()->graphs;
    CHECK(std::exchange(graphs, {}) == buckets);
    rig.run({.phase = Phase::kDecode}, 1, 9);
    CHECK(graphs.contains(16) == padded);
    for (int slots = 1; slots <= kSlots; ++slots) rig.run({.phase = Phase::kDecode}, 1, slots);
    CHECK(graphs == buckets);
  }
}

}  // namespace
}  // namespace tessera::test
