// A model split over devices, each of which refuses what belongs to another.
#include <doctest/doctest.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <numeric>
#include <thread>

#include "kernels/device/port.h"
#include "runtime/load.h"
#include "tests/models/tiny_deepseek4.h"
#include "tests/models/tiny_gemma4.h"
#include "tests/runtime/checked_device.h"

namespace tessera::test {
namespace {

using Names = std::vector<std::string>;

constexpr int kSlots = 3;
constexpr int kPagesPerSlot = 3;
constexpr int kChunk = 50;
constexpr int kPrompt = 3 * kChunk;

struct TiedLlama : TinyModel {
  TiedLlama() {
    shapes.erase("lm_head.weight");
    config["tie_word_embeddings"] = true;
  }
};

class Rig {
 public:
  Rig(const ModelFiles& files, const Names& names, SplitMode mode = SplitMode::kLayer,
      bool staged = false)
      : text_(kPrompt + kSlots), pages_(size_t{kSlots} * kPagesPerSlot) {
    runner_ = load_model(files, open_checked(names, faults),
                         {.pool_tokens = kSlots * kPagesPerSlot * kPageTokens,
                          .slots = kSlots,
                          .step_tokens = kPrompt,
                          .split = mode,
                          .shares = std::vector<double>(names.size(), 1),
                          .staged_copies = staged})
                  .runner;
    std::iota(text_.begin(), text_.end(), 3);
    std::iota(pages_.rbegin(), pages_.rend(), 0);
  }

  // Every logit and token of a history that keeps the pipeline full. The first are of a prompt.
  std::vector<float> play() {
    for (int slot = 0; slot < kSlots; ++slot)
      runner_->start(slot, {{.temperature = 2, .seed = static_cast<uint64_t>(slot)}}, {});
    for (int slot = 0; slot < kSlots; ++slot)
      for (int at = 0; at < kPrompt; at += kChunk) launch({chunk(slot, at)});
    for (int at = kPrompt; at < kPrompt + 4; ++at) {
      launch({decode(0, at), decode(2, at)});
      launch({decode(1, at)});
    }
    for (int at = kPrompt + 4; at < kPrompt + 7; ++at) launch({decode(0, at)});
    sample_under_mask();
    resume_from_checkpoint();
    while (in_flight_ > 0) collect();
    return std::exchange(results_, {});
  }

  StepSpan chunk(int slot, int position) const {
    StepSpan span = decode(slot, position);
    span.phase = Phase::kPrefill;
    span.tokens = std::span(text_).subspan(slot + position, kChunk);
    span.sample = span.keep_logits = position + kChunk == kPrompt;
    if (has_state() && slot == 0 && position == kChunk) span.checkpoints = {&kCheckpoint, 1};
    return span;
  }

  void launch(const std::vector<StepSpan>& spans) {
    if (in_flight_ >= runner_->limits().depth) collect();
    runner_->launch(spans);
    ++in_flight_;
  }

  std::array<Faults, 3> faults;

 private:
  static constexpr StateCheckpoint kCheckpoint{2 * kChunk, 0};

  bool has_state() const { return runner_->limits().retention.checkpoint_slots > 0; }

  StepSpan decode(int slot, int position) const {
    const auto pages = std::span(pages_).subspan(size_t{kPagesPerSlot} * slot, kPagesPerSlot);
    return {.slot = slot,
            .position = position,
            .pages = pages,
            .sample = true,
            .keep_logits = true,
            .window_pages = pages,
            .phase = Phase::kDecode};
  }

  void sample_under_mask() {
    StepSpan deferred = decode(1, kPrompt + 4);
    deferred.defer = true;
    launch({deferred});
    const std::vector<uint32_t> odd_tokens(mask_words(TinyModel::kVocab), 0xaaaaaaaa);
    if (in_flight_ >= runner_->limits().depth) collect();
    runner_->sample_deferred(std::array{DeferredSample{1, kPrompt + 5, odd_tokens}});
    ++in_flight_;
    launch({decode(1, kPrompt + 5)});
  }

  void resume_from_checkpoint() {
    if (has_state()) runner_->restore(0, kCheckpoint.state_slot);
    launch({decode(2, kPrompt + 4), chunk(0, kCheckpoint.position)});
  }

  void collect() {
    const StepResult step = runner_->collect();
    --in_flight_;
    results_.insert(results_.end(), step.logits.begin(), step.logits.end());
    for (const SampleResult& sample : step.samples) {
      CHECK(sample.finite);
      results_.push_back(static_cast<float>(sample.token));
    }
  }

  std::unique_ptr<Runner> runner_;
  std::vector<Token> text_;
  std::vector<int32_t> pages_;
  std::vector<float> results_;
  int in_flight_ = 0;
};

bool can_split(const Names& pair, SplitMode mode) {
  return mode != SplitMode::kTensor || std::ranges::count(pair, "cpu") != 1;
}

void check_split(const TinyModel& model, SplitMode mode) {
  const ModelFiles files = model.save();
  for (const Names& pair : device_pairs()) {
    if (!can_split(pair, mode)) continue;
    CAPTURE(pair[0]);
    CAPTURE(pair[1]);
    const std::vector<float> alone = Rig(files, {pair[0]}).play();
    const std::vector<float> split = Rig(files, pair, mode).play();
    if (pair[0] == pair[1] && mode == SplitMode::kLayer) CHECK((split == alone));
    // Otherwise the rounding differs, and sooner or later so do the sampled tokens.
    float error = 0;
    for (int i = 0; i < TinyModel::kVocab; ++i) error += std::abs(split[i] - alone[i]);
    CHECK(error / TinyModel::kVocab < 0.05);

    for (const bool staged : {false, true}) {
      if (staged && std::ranges::count(pair, "cpu") > 0) continue;  // It is staged anyway.
      for (const int slow : {0, 1}) {
        CAPTURE(staged);
        CAPTURE(slow);
        Rig rig(files, pair, mode, staged);
        rig.faults[slow].slow = true;
        CHECK((rig.play() == split));
      }
    }
  }
}

TEST_CASE("split: tied embeddings serve both ends") { check_split(TiedLlama(), SplitMode::kLayer); }

TEST_CASE("split: Gemma's shared KV caches, carried values and early exit") {
  check_split(TinyGemma(), SplitMode::kLayer);
}

TEST_CASE("split: DeepSeek's hyper-connections and state") {
  check_split(TinyDeepSeek(), SplitMode::kLayer);
}

TEST_CASE("split: three stages give one device's bits, whichever is slow") {
  const ModelFiles files = TinyDeepSeek().save();
  for (const std::string& device : device_names()) {
    const std::vector<float> alone = Rig(files, {device}).play();
    for (const int slow : {0, 1, 2}) {
      Rig rig(files, {device, device, device});
      rig.faults[slow].slow = true;
      CHECK((rig.play() == alone));
    }
  }
}

TEST_CASE("split: experts") { check_split(TinyDeepSeek(), SplitMode::kExpert); }

TEST_CASE("split: tensors") {
  check_split(TiedLlama(), SplitMode::kTensor);
  check_split(TinyGemma(), SplitMode::kTensor);
  check_split(TinyDeepSeek(), SplitMode::kTensor);
}

TEST_CASE("split: the first device begins a chunk before the second has ended the last") {
  const TinyModel model;
  for (const Names& pair : device_pairs()) {
    Rig rig(model.save(), pair);
    auto& [first, second, unused] = rig.faults;
    first.embeddings = 0;
    second.paused = true;
    for (const int at : {0, kChunk}) rig.launch({rig.chunk(0, at)});
    for (int i = 0; i < 60000 && first.embeddings < 2; ++i)
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
    CHECK(first.embeddings.load() == 2);
    second.paused = false;
    second.paused.notify_all();
  }
}

TEST_CASE("split: a failure on either device is thrown, and nothing hangs") {
  const TinyDeepSeek model;
  const ModelFiles files = model.save();
  for (const Names& pair : device_pairs())
    for (const SplitMode mode : {SplitMode::kLayer, SplitMode::kExpert, SplitMode::kTensor})
      for (const int failing : {0, 1})
        for (const int ops : {2, 100}) {
          if (!can_split(pair, mode)) continue;
          Rig rig(files, pair, mode);
          rig.faults[failing].ops_to_fail = ops;
          CHECK(refusal_of([&] { rig.play(); }) == "the device has broken");
        }
}

TEST_CASE("split: whichever allocation fails at start-up, that is the error") {
  const TinyDeepSeek model;
  const ModelFiles files = model.save();
  for (const Names& pair : device_pairs()) {
    const int stride = pair == Names{"cpu", "cpu"} ? 1 : 29;  // Opening a GPU takes long.
    for (const SplitMode mode :
         {SplitMode::kNone, SplitMode::kLayer, SplitMode::kExpert, SplitMode::kTensor})
      for (int failing = 0; failing < (mode == SplitMode::kNone ? 1 : 2); ++failing)
        for (int allocation = 1; can_split(pair, mode);
             allocation += mode == SplitMode::kTensor ? 7 * stride : stride) {
          std::array<Faults, 2> faults;
          faults[failing].allocations_to_fail = allocation;
          const RunnerOptions options{.pool_tokens = 128, .split = mode, .shares = {1, 1}};
          const doctest::String refusal =
              refusal_of([&] { load_model(files, open_checked(pair, faults), options); });
          const bool failed = faults[failing].allocations_to_fail == 0;
          REQUIRE(refusal == (failed ? "the device is out of memory" : "accepted"));
          if (!failed) break;
        }
  }
}

TEST_CASE("split: the checks catch another device's memory and events") {
  std::array<Faults, 2> faults;
  const auto devices = open_checked({"cpu", "cpu"}, faults);
  const auto& first = devices.front();
  const auto& second = devices.back();
  const Buffer memory = first->allocate(64);
  first->zero(memory.get(), 64);
  CHECK_THROWS_AS(second->zero(memory.get(), 64), std::logic_error);
  CHECK_THROWS_AS(second->open_port()->fetch(memory.get(), "", 1), std::logic_error);

  const auto own = first->create_event(Timing::kOn);
  const auto other = second->create_event(Timing::kOn);
  const auto port = first->open_port();
  CHECK_THROWS_AS(port->await(*other), std::logic_error);
  own->record();
  other->record();
  port->await(*other);
  CHECK_THROWS_AS(port->await(*own), std::logic_error);
  CHECK_THROWS_AS(own->seconds_since(*other), std::logic_error);
}

}  // namespace
}  // namespace tessera::test
