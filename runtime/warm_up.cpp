#include "runtime/warm_up.h"

#include <algorithm>
#include <numeric>
#include <vector>

#include "models/step/pooling.h"
#include "runtime/decode_buckets.h"

namespace tessera {
namespace {

// The results are unused, so all sequences share the first pages.
class WarmUp {
 public:
  WarmUp(Runner& runner, int length)
      : runner_(runner), zeros_(std::max(length, kMaxDrafts)), pages_(pages_for(length)) {
    std::iota(pages_.begin(), pages_.end(), 0);
  }

  void prefill(int length) { run({start(0, length, Phase::kPrefill)}); }

  std::vector<StepSpan> decode(int sequences) {
    std::vector<StepSpan> spans(sequences);
    for (int slot = 0; slot < sequences; ++slot) spans[slot] = start(slot, 1, Phase::kDecode);
    run(spans);
    return spans;
  }

  // As many sequences as possible have drafts, so that the drafter meets each of its own buckets.
  void verify(int rows, bool frequent_drafts) {
    const RunnerLimits& limits = runner_.limits();
    std::vector<StepSpan> spans = decode(std::min((rows + 1) / 2, limits.slots));
    const auto count = static_cast<int>(spans.size());
    for (StepSpan& span : spans) {
      span.position = 1;
      span.frequent_drafts = frequent_drafts;
      span.drafts = (rows + span.slot) / count - 1;
      if (!limits.drafting.neural) span.guess = std::span(zeros_).first(span.drafts);
    }
    run(spans);
  }

 private:
  StepSpan start(int slot, int tokens, Phase phase) {
    runner_.start(slot, {}, {});
    const bool pool = pools(runner_.limits().pooler);
    return {.slot = slot,
            .tokens = std::span(zeros_).first(tokens),
            .pages = pages_,
            .sample = !pool,
            .window_pages = pages_,
            .phase = phase,
            .pool = pool};
  }

  void run(const std::vector<StepSpan>& spans) {
    runner_.launch(spans);
    runner_.collect();
  }

  Runner& runner_;
  std::vector<Token> zeros_;
  std::vector<int32_t> pages_;
};

}  // namespace

void warm_up(Runner& runner, bool all_in_vram) {
  constexpr int kShortPrompt = 40;  // It reaches the prefill kernels, and a CPU's part is brief.
  const RunnerLimits& limits = runner.limits();
  const int length = std::min(
      {limits.step_tokens, limits.context - 1, all_in_vram ? limits.step_tokens : kShortPrompt});
  if (length == 0) return;
  WarmUp steps(runner, length);
  steps.prefill(length);
  if (pools(limits.pooler)) return;

  const auto captured = [&](bool drafts) {
    const Buckets buckets(limits, drafts);
    std::vector<int> all = buckets.all();
    std::erase_if(all, [&](int rows) { return !all_in_vram && rows > buckets.most_offloaded(); });
    return all;
  };
  for (const int rows : captured(false)) steps.decode(rows);
  if (limits.context < 2 + limits.max_drafts) return;
  for (const int rows : captured(true)) {
    steps.verify(rows, false);
    if (limits.drafting.frequent_tokens > 0) steps.verify(rows, true);
  }
}

}  // namespace tessera
