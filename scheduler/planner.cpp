#include "scheduler/planner.h"

#include <algorithm>
#include <bit>
#include <functional>
#include <span>

#include "models/step/pooling.h"

namespace tessera {
namespace {

constexpr int kRowTile = 128;  // A GEMM costs the same up to a multiple of this many rows.
// The context length at which attention doubles a token's cost, on an 8B model.
constexpr double kDoublingDepth = 24576;
constexpr int kSequencesPerBudget = 32;
constexpr int kMaxPassedOver = 3;
constexpr int kMaxSparseCheckpoints = 4;

bool needs_prefill(const RunningView& seq) {
  return !seq.decoding && !seq.replaying && seq.unscheduled > 0;
}

// A model that pools always packs its prompts within the small budget.
bool is_busy(const Snapshot& now, const RunnerLimits& limits) {
  return pools(limits.pooler) || std::ranges::any_of(now.running, [](const auto& seq) {
           return seq.decoding || seq.replaying || seq.deferred;
         });
}

// Each pass reads all the weights, so a crowd, whose steps are long anyway, gets longer chunks.
// Arrivals count too: prompts that are read together also decode and end together.
int busy_budget(const Snapshot& now, const RunnerLimits& limits) {
  if (pools(limits.pooler)) return limits.busy_step_tokens;
  const int sequences = static_cast<int>(now.running.size()) + now.arrivals;
  const int budgets = std::max(sequences / kSequencesPerBudget, 1);
  return std::min(budgets * limits.busy_step_tokens, limits.step_tokens);
}

// The token budget of a step's prefill pass. While a sequence waits for its next token, the budget
// is smaller, and tokens are weighted by their position.
class Budget {
 public:
  Budget(const Snapshot& now, const RunnerLimits& limits)
      : alignment_(limits.chunk_alignment),
        whole_(needs_whole_prompts(limits.pooler)),
        busy_(is_busy(now, limits)),
        most_(limits.step_tokens),
        busy_most_(std::max(busy_budget(now, limits), alignment_)),
        cost_left_(busy_most_) {}

  // The size of a sequence's prefill chunk. A chunk that does not end its prompt ends the step.
  int take(const RunningView& seq) {
    const double weight = 1 + seq.position / kDoublingDepth;
    const int spare = (busy_ ? busy_most_ : most_) - tokens_;
    if (spare <= 0 || (busy_ && cost_left_ <= 0)) return 0;
    const int affordable =
        busy_ ? std::clamp(static_cast<int>(cost_left_ / weight), 1, spare) : spare;
    const int chunk =
        seq.unscheduled <= affordable ? seq.unscheduled : cut(seq, fill_tiles(affordable, spare));
    tokens_ += chunk;
    cost_left_ -= chunk * weight;
    busy_ = true;  // If this prompt has ended, its first token waits for the rest of the step.
    return chunk;
  }

 private:
  // The chunk within `spare` that brings the pass to the nearest multiple of kRowTile, if any does.
  int fill_tiles(int chunk, int spare) const {
    if (tokens_ + chunk < kRowTile * 3 / 4) return chunk;
    const int total = std::min(tokens_ + chunk + kRowTile / 2, tokens_ + spare);
    const int rounded = total - total % kRowTile - tokens_;
    return 2 * rounded >= chunk ? rounded : chunk;
  }

  // The next chunk must start at a multiple of the alignment. A step's first is never empty.
  int cut(const RunningView& seq, int chunk) const {
    const bool first = tokens_ == 0;
    if (whole_) return first ? seq.unscheduled : 0;
    chunk = std::min(std::max(chunk - chunk % alignment_, first ? alignment_ : 0), seq.unscheduled);

    // Models with such images have no recurrent state, which is what needs the alignment.
    const int end = seq.position + chunk;
    const auto image = std::ranges::upper_bound(seq.whole_images, end, {}, &PromptImage::end);
    if (image == seq.whole_images.end() || image->position >= end) return chunk;
    const int before = std::max(image->position - seq.position, 0);
    const int through = image->end() - seq.position;
    return first && 2 * before < chunk && through <= most_ ? through : before;
  }

  int alignment_;
  bool whole_;
  int tokens_ = 0;
  bool busy_;
  int most_;
  int busy_most_;
  double cost_left_;
};

// The order of prefill: fewest tokens first, to the prompt's end or to a prefix that another
// sequence awaits. The one of highest priority regularly goes first, so that it cannot starve.
// Prompts that are pooled go by rank, as a request needs its longest as much as its shortest.
std::vector<int> prefill_order(const Snapshot& now, const RunnerLimits& limits) {
  std::vector<int> order;
  for (int i = 0; i < std::ssize(now.running); ++i) {
    if (needs_prefill(now.running[i])) order.push_back(i);
  }
  if (order.empty() || pools(limits.pooler)) return order;
  const bool first_leads = now.running[order.front()].passed_over >= kMaxPassedOver;
  std::ranges::stable_sort(std::span(order).subspan(first_leads ? 1 : 0), {}, [&](int i) {
    return std::min(now.running[i].unscheduled, now.running[i].awaited_in);
  });
  return order;
}

// The sequences that decode in the next step. When pipeline stages can run steps at once, they form
// as many micro-batches, and whatever does not wait for the last step's tokens goes first.
std::vector<int> next_decodes(const Snapshot& now, int groups) {
  std::vector<int> decodes;
  for (int i = 0; i < std::ssize(now.running); ++i) {
    if (now.running[i].decoding) decodes.push_back(i);
  }
  if (groups == 1) return decodes;
  const size_t group_size = (decodes.size() + groups - 1) / groups;
  // A sequence in one of the last steps still waits for its token, and would stall the pipeline.
  const auto in_pipeline = [groups](const RunningView& seq) { return seq.idle_steps + 1 < groups; };
  const bool others_can_go = std::ranges::any_of(now.running, [&](const RunningView& seq) {
    return needs_prefill(seq) || (seq.decoding && !in_pipeline(seq));
  });
  if (others_can_go) std::erase_if(decodes, [&](int i) { return in_pipeline(now.running[i]); });
  std::ranges::stable_sort(decodes, std::greater{},
                           [&](int i) { return now.running[i].idle_steps; });
  decodes.resize(std::min(decodes.size(), group_size));
  std::ranges::sort(decodes);
  return decodes;
}

bool pages_will_return(const Snapshot& now) {
  return now.pages_returning || std::ranges::any_of(now.running, [](const auto& seq) {
           return seq.unscheduled == 0 && !seq.deferred && !seq.awaits_image;
         });
}

// Adds up to `rows` drafts to the decodes in `spans`. They take only pages that every decode has
// left, by rank.
void add_drafts(const Snapshot& now, std::span<PlannedSpan> spans, int pages, int rows,
                const RunnerLimits& limits) {
  if (rows <= 0 || limits.max_drafts == 0) return;
  std::vector<DraftOffer> offers(spans.size());
  for (int i = 0, buffers = now.draft_buffers; i < std::ssize(spans); ++i) {
    const RunningView& seq = now.running[spans[i].sequence];
    if (seq.draft_pages > pages || (seq.defers_drafts && buffers-- <= 0)) continue;
    pages -= seq.draft_pages;
    offers[i] = seq.drafts;
  }
  const std::vector<int> drafts = plan_drafts(offers, rows, now.draft_cost, limits).drafts;
  for (size_t i = 0; i < spans.size(); ++i) spans[i].drafts = drafts[i];
}

// Gives up to `rows` rows of the decode pass to replays, by rank, and returns how many they took.
int add_replays(const Snapshot& now, std::vector<PlannedSpan>& spans, int rows) {
  int added = 0;
  for (int i = 0; i < std::ssize(now.running) && added < rows; ++i) {
    if (!now.running[i].replaying) continue;
    spans.push_back({i, std::min(now.running[i].unscheduled, rows - added)});
    added += spans.back().tokens;
  }
  return added;
}

}  // namespace

Admission plan_admission(const Snapshot& now, const Applicant& applicant,
                         const RunnerLimits& limits) {
  int ahead = 0;
  for (const RunningView& seq : std::span(now.running).first(applicant.higher_priority)) {
    const bool goes_first = pools(limits.pooler) || seq.unscheduled <= applicant.unscheduled;
    if (needs_prefill(seq) && goes_first) ahead += seq.unscheduled;
  }
  const int budget = is_busy(now, limits) ? busy_budget(now, limits) : limits.step_tokens;
  if (ahead > 0 && ahead >= budget) return Admission::kNoBudget;

  // Without a spare page for each growing sequence, an admission would soon cause a pre-emption.
  const auto growing = std::ranges::count_if(now.running, &RunningView::will_grow);
  return applicant.pages + growing <= now.available_pages ? Admission::kAdmit : Admission::kNoPages;
}

bool may_pass(const Snapshot& now, int higher_priority, int pages, const RunnerLimits& limits) {
  // As in plan_admission(), each sequence needs a spare page.
  for (const RunningView& seq : std::span(now.running).subspan(higher_priority))
    pages += seq.pages + 1;
  return pages + 1 <= limits.pages;
}

StepPlan plan_step(const Snapshot& now, const RunnerLimits& limits) {
  StepPlan plan;
  int pages = now.available_pages;
  for (const int i : next_decodes(now, limits.concurrent_steps)) {
    const RunningView& seq = now.running[i];
    if (seq.next_pages <= pages) {
      pages -= seq.next_pages;
      plan.spans.push_back({i, 1});
    } else if (!pages_will_return(now)) {
      return {.preempt = static_cast<int>(now.running.size()) - 1};
    }
  }

  const auto sampled = static_cast<int>(plan.spans.size());
  const int decodes = sampled + add_replays(now, plan.spans, limits.decode_rows() - sampled);
  add_drafts(now, std::span(plan.spans).first(sampled), pages, limits.verify_rows() - decodes,
             limits);
  Budget budget(now, limits);
  const std::vector<int> order = prefill_order(now, limits);
  for (const int i : order) {
    // Scored prompts take a pass of their own, so sharing a step with others saves nothing.
    if (now.running[i].scoring != now.running[order.front()].scoring) continue;
    const int chunk = budget.take(now.running[i]);
    if (chunk > 0) plan.spans.push_back({i, chunk});
    if (chunk < now.running[i].unscheduled) break;
  }
  return plan;
}

std::vector<CheckpointRequest> plan_checkpoints(const CheckpointView& seq, int from, int to,
                                                const Retention& retention) {
  if (!retention.needs_checkpoints()) return {};
  const int interval = retention.checkpoint_interval;
  const auto intervals = static_cast<unsigned>(seq.prompt_length / interval);
  const int spacing =
      interval * static_cast<int>(std::bit_ceil(intervals / kMaxSparseCheckpoints + 1));
  const int end_length = kEndCheckpoints * interval;
  const bool has_state = retention.checkpoint_slots > 0;

  std::vector<CheckpointRequest> points;
  for (int at = (from / interval + 1) * interval; at <= to; at += interval) {
    const bool in_prompt = at < seq.prompt_length;
    const bool near_end = at >= (in_prompt ? seq.prompt_length : seq.known) - end_length;
    // Until the window slides, a stateless checkpoint holds no page that the next one does not.
    const bool costless = !has_state && at <= retention.window;
    // Without the prompt's last checkpoint, the next turn prefills the whole conversation. Without
    // a reply's, it prefills only that reply.
    const bool last = in_prompt && at + interval > seq.prompt_length - kPromptTail;
    const bool branch = std::ranges::count(seq.branches, at) > 0;
    if ((has_state ? last : near_end) || branch)
      points.push_back({.position = at, .branch = branch});
    else if (near_end || costless || (in_prompt && at % spacing == 0))
      points.push_back({at, true});
  }
  return points;
}

}  // namespace tessera
