// A Runner whose model is a hash. A KV cache entry, a window's entry and a state slot are each the
// hash of a token and all before it, so a sequence that reads one other than its own is caught at
// once. A breach of the Runner's contract or of the cache's invariants throws std::logic_error.
#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <deque>
#include <functional>
#include <map>
#include <optional>
#include <set>
#include <stdexcept>
#include <utility>
#include <vector>

#include "kernels/sampling/scores.h"
#include "kvcache/block.h"
#include "models/step/pooling.h"
#include "runtime/runner.h"
#include "runtime/vision/image_embeddings.h"

namespace tessera::testing {

inline uint64_t chain(uint64_t state, Token token) { return mix_bits(state * 31 + token); }

inline SampleResult fake_score(uint64_t state, Token token) {
  return {.token = token, .logprob = -static_cast<float>(chain(state, token) % 4096)};
}

// It depends on how many tokens were generated, as penalties do.
inline SampleResult fake_sample(uint64_t state, uint64_t seed, size_t generated, int vocab,
                                std::span<const uint32_t> allowed = {}) {
  auto token = static_cast<Token>(mix_bits(state + seed * 977 + generated) % vocab);
  while (!allowed.empty() && (allowed[token / 32] >> token % 32 & 1) == 0)
    token = (token + 1) % vocab;
  return fake_score(state, token);
}

inline float fake_pooled(uint64_t state, int column) { return fake_score(state, column).logprob; }

// What the model sees of the tokens from `position` on: in an image, a token of that image's own.
inline std::vector<Token> with_images(std::span<const Token> tokens, int position,
                                      std::span<const PromptImage> images) {
  std::vector<Token> seen(tokens.begin(), tokens.end());
  const int end = position + static_cast<int>(tokens.size());
  for (const PromptImage& image : images)
    for (int at = std::max(image.position, position); at < std::min(image.end(), end); ++at)
      seen[at - position] = ((image.digest[0] + 1) << 20) + at - image.position;
  return seen;
}

class FakeRunner : public Runner {
 public:
  struct Span {
    int slot, position, size, drafts, unverified;  // `size` leaves out the drafts.
    std::vector<Token> tokens, score;
    std::vector<int32_t> pages, window_pages;
    std::vector<StateCheckpoint> checkpoints;
    bool sample, defer;
    int owner;  // Counts the calls of start().
    std::vector<Token> guess;
    int draft_buffer;
    bool pool;
  };
  struct Resumed {
    int slot, position, owner;
    std::vector<uint32_t> allowed;
    std::optional<int> draft_buffer;
  };
  // Like a device's stream, it runs nothing until it must.
  struct Step {
    std::vector<std::pair<int, int>> restores;  // Slots, and the checkpoints' state slots.
    std::vector<Span> spans;
    std::vector<Resumed> resumed;
    StepResult result;
  };

  std::function<bool()> is_ready = [] { return false; };
  std::function<void()> on_launch = [] {};
  std::function<void()> on_collect = [] {};
  std::function<void(int step)> before_step = [](int) {};
  std::function<double(int rows)> seconds = [](int) { return 0; };
  std::function<bool()> draft_is_right = [] { return true; };
  Token poison = -1;  // The next time that this token is computed, its entry is NaN.
  std::vector<std::vector<int>> history;  // The rows of each step's spans.
  int device_tokens = 0;                  // Spans whose token had not reached the host.
  int restores = 0;
  int accepted = 0, rejected = 0;  // Drafts.
  int guessed = 0, masked = 0;     // Accepted drafts that came from the host, and that had masks.
  int device_positions = 0;        // Spans whose position the host did not know.

  FakeRunner(RunnerLimits limits, int page_tokens)
      : limits_(limits),
        page_tokens_(page_tokens),
        entries_(static_cast<size_t>(limits.pages) * page_tokens),
        window_entries_(static_cast<size_t>(limits.retention.window_pages) * page_tokens),
        checkpoint_slots_(limits.retention.checkpoint_slots),
        live_states_(limits.slots),
        deferred_(limits.slots),
        slot_owner_(limits.slots, -1) {}

  int in_flight() const { return static_cast<int>(steps_.size()); }
  int forward_in_flight() const {
    return static_cast<int>(
        std::ranges::count_if(steps_, [](const Step& step) { return !step.spans.empty(); }));
  }

  int launched() const { return collected_ + in_flight(); }

  std::span<std::byte> bytes_of(Block block) {
    const auto page_in = [&](auto& pool) {
      return std::as_writable_bytes(
          std::span(&pool.at(size_t{1} * block.index * page_tokens_), page_tokens_));
    };
    if (block.kind == BlockKind::kPage) return page_in(entries_);
    if (block.kind == BlockKind::kWindowPage) return page_in(window_entries_);
    const int slot = block.index - limits_.retention.checkpoint_slots;
    return std::as_writable_bytes(
        std::span(slot < 0 ? &checkpoint_slots_.at(block.index) : &live_states_.at(slot), 1));
  }

  // Restores run with the next step, but come before a copy into the same slot.
  void overtake_restores(Block block) {
    std::erase_if(restores_, [&](const std::pair<int, int>& restore) {
      return block.kind == BlockKind::kState &&
             block.index == live_state_slot(limits_, restore.first);
    });
  }

  // Runs the first `count` steps. False if they had all run.
  bool run_until(int count) {
    if (ran_ >= count) return false;
    for (; ran_ < count; ++ran_) {
      before_step(ran_);
      run(steps_.at(ran_ - collected_));
    }
    return true;
  }

  const RunnerLimits& limits() const override { return limits_; }

  void start(int slot, const Sampling& sampling, KnownTokens known) override {
    slot_owner_.at(slot) = static_cast<int>(owners_.size());
    owners_.push_back({.seed = sampling.seed,
                       .prompt_length = static_cast<int>(known.prompt_length),
                       .generated = known.all.size() - known.prompt_length});
  }

  void restore(int slot, int checkpoint_slot) override {
    restores_.emplace_back(slot, checkpoint_slot);
    ++restores;
  }

  void launch(std::span<const StepSpan> spans) override {
    expect(!spans.empty() && forward_in_flight() < limits_.depth, "an empty step, or too many");
    Step step{.restores = std::exchange(restores_, {})};
    std::set<int> slots;
    std::map<Phase, int> rows;
    auto& sizes = history.emplace_back();
    for (const StepSpan& span : spans) {
      step.spans.push_back(copy(span));
      expect(slots.insert(span.slot).second, "two spans in one slot");
      check_phase(span, step.spans.back().size);
      check_images(span, span.position + step.spans.back().size);
      rows[span.phase] += sizes.emplace_back(step.spans.back().size + span.drafts);
      device_tokens += span.tokens.empty() ? 1 : 0;
      device_positions += span.unverified > 0 ? 1 : 0;
    }
    expect(rows[Phase::kPrefill] <= limits_.step_tokens &&
               rows[Phase::kDecode] <= limits_.decode_rows(),
           "a pass beyond the budget");
    const auto pass_of = [](const StepSpan& span) {
      return std::pair(span.phase == Phase::kPrefill, span.scoring);
    };
    expect(std::ranges::is_sorted(spans, {}, pass_of), "passes out of order");
    steps_.push_back(std::move(step));
    check_writes_are_private();
    check_spans_are_independent();
    on_launch();
  }

  void sample_deferred(std::span<const DeferredSample> samples) override {
    expect(!samples.empty() && in_flight() - forward_in_flight() < limits_.depth,
           "no samples, or too many");
    Step& step = steps_.emplace_back();
    size_t rows = 0;
    for (const auto& [slot, position, allowed, buffer] : samples) {
      expect(!allowed.empty() && allowed.size() % mask_words(limits_.vocab) == 0, "a wrong mask");
      rows += allowed.size() / mask_words(limits_.vocab);
      step.resumed.push_back(
          {slot, position, slot_owner_.at(slot), {allowed.begin(), allowed.end()}, buffer});
    }
    expect(std::cmp_less_equal(rows, limits_.verify_rows()), "too many deferred rows");
  }

  bool ready() const override {
    expect(!steps_.empty(), "ready() with no step");
    return is_ready();
  }

  StepResult collect() override {
    expect(!steps_.empty(), "collect() with no step");
    on_collect();
    run_until(collected_ + 1);
    StepResult result = std::move(steps_.front().result);
    ++collected_;
    steps_.pop_front();
    return result;
  }

 private:
  struct Entry {
    uint64_t before = 0, state = 0;
    bool finite = true;
    bool decoded = false;
  };
  struct Owner {
    uint64_t seed = 0;
    int prompt_length = 0;
    size_t generated = 0;
    Token chosen = -1;
    int length = -1;  // As the device knows it.
  };
  // A span's last token, or a draft after it.
  struct Row {
    Token token = 0;
    Entry entry;
  };
  struct Deferred {
    int owner = -1, position = 0;
    std::vector<Row> rows;
  };

  static void expect(bool condition, const char* breach) {
    if (!condition) throw std::logic_error(breach);
  }

  Span copy(const StepSpan& span) {
    const int size = std::max(1, static_cast<int>(span.tokens.size()));
    const int end = span.position + span.unverified + size + span.drafts;
    expect(span.drafts <= limits_.max_drafts, "too many drafts");
    expect(span.drafts == 0 || (size == 1 && span.sample), "drafts outside a decode");
    expect(span.guess.empty() ? span.drafts == 0 || limits_.drafting.neural
                              : std::ssize(span.guess) == span.unverified + span.drafts,
           "drafts without a source");
    expect(span.unverified <= limits_.depth * limits_.max_drafts, "too many drafts in flight");
    expect(!span.defer || span.drafts <= kMaxDeferredDrafts, "too many deferred drafts");
    expect(span.drafts + span.unverified == 0 || span.checkpoints.empty(),
           "a checkpoint at an unknown position");
    expect(end <= limits_.context, "a span beyond the context");
    expect(std::ssize(span.pages) == (end + page_tokens_ - 1) / page_tokens_, "a wrong page count");
    expect(span.score.empty() || std::ssize(span.score) == size - (span.sample ? 1 : 0),
           "a wrong score count");
    return {span.slot,
            span.position,
            size,
            span.drafts,
            span.unverified,
            with_images(span.tokens, span.position, span.images),
            {span.score.begin(), span.score.end()},
            {span.pages.begin(), span.pages.end()},
            {span.window_pages.begin(), span.window_pages.end()},
            {span.checkpoints.begin(), span.checkpoints.end()},
            span.sample,
            span.defer,
            slot_owner_.at(span.slot),
            {span.guess.begin(), span.guess.end()},
            span.draft_buffer,
            span.pool};
  }

  void check_phase(const StepSpan& span, int size) const {
    const int prompt_length = owners_.at(slot_owner_.at(span.slot)).prompt_length;
    if (span.phase == Phase::kDecode) {
      expect(span.position >= prompt_length && !span.scoring, "a prompt's token decoded");
    } else {
      expect(span.position + size <= prompt_length, "a generated token prefilled");
      expect(span.position % limits_.chunk_alignment == 0 ||
                 (limits_.bidirectional_image_tokens > 0 && !span.images.empty()),
             "a chunk out of alignment");
    }
    expect(span.scoring || span.score.empty(), "scores outside a scoring pass");
    expect(span.pool == (pools(limits_.pooler) && span.position + size == prompt_length) &&
               !(pools(limits_.pooler) && span.sample),
           "a result of the wrong kind");
    expect(!needs_whole_prompts(limits_.pooler) || size == prompt_length, "a prompt in chunks");
  }

  void check_images(const StepSpan& span, int end) const {
    for (const PromptImage& image : span.images) {
      if (image.end() <= span.position || image.position >= end) continue;
      expect(image.embeddings->request()->state == EncodedImage::State::kReady,
             "an image that is not encoded");
      expect(limits_.bidirectional_image_tokens == 0 || image.end() <= end, "an image in chunks");
    }
  }

  // No other sequence uses, in any step in flight, a page that the newest step writes.
  void check_writes_are_private() const {
    std::map<int32_t, int> writers;
    for (const Span& span : steps_.back().spans) {
      for (size_t i = span.position / page_tokens_; i < span.pages.size(); ++i) {
        expect(writers.emplace(span.pages[i], span.owner).second, "a page written twice");
      }
    }
    for (const Step& step : steps_) {
      for (const Span& span : step.spans) {
        for (const int32_t page : span.pages) {
          const auto writer = writers.find(page);
          expect(writer == writers.end() || writer->second == span.owner, "a shared page written");
        }
      }
    }
  }

  // The spans of a step run at once, so none may write a window page or a state slot that another
  // uses.
  void check_spans_are_independent() const {
    const int window = limits_.retention.window;
    std::map<int32_t, int> users;
    std::set<int32_t> written;
    for (const Span& span : steps_.back().spans) {
      for (int i = first_key(span.position, window) / page_tokens_;
           i < std::ssize(span.window_pages); ++i)
        ++users[span.window_pages[i]];
      for (const StateCheckpoint& checkpoint : span.checkpoints)
        expect(written.insert(checkpoint.state_slot).second, "a state slot written twice");
    }
    for (const Span& span : steps_.back().spans) {
      for (size_t i = span.position / page_tokens_; i < span.window_pages.size(); ++i)
        expect(users[span.window_pages[i]] == 1, "a shared window page written");
    }
  }

  Entry& entry(const Span& span, int position) {
    return entries_.at(span.pages.at(position / page_tokens_) * page_tokens_ +
                       position % page_tokens_);
  }

  uint64_t& window_entry(const Span& span, int position) {
    return window_entries_.at(span.window_pages.at(position / page_tokens_) * page_tokens_ +
                              position % page_tokens_);
  }

  // Reads all that the span's first token sees, and gives the entry before it.
  Entry read_cache(const Span& span) {
    const Retention& kept = limits_.retention;
    const int prompt_length = owners_[span.owner].prompt_length;
    Entry last{.state = 1};
    for (int position = 0; position < span.position; ++position) {
      const Entry& cached = entry(span, position);
      expect(cached.before == last.state, "a sequence read another's entry");
      expect(position < prompt_length ? !cached.decoded || limits_.prompts_reuse_replies
                                      : cached.decoded,
             "a sequence read an entry of the other phase");
      last = {cached.before, cached.state, last.finite && cached.finite};
      if (kept.window > 0 && position >= first_key(span.position, kept.window))
        expect(window_entry(span, position) == last.state, "a sequence read another's window");
    }
    if (kept.checkpoint_slots > 0 && span.position > 0)
      expect(live_states_[span.slot] == last.state, "a sequence read another's state");
    return last;
  }

  SampleResult choose(Owner& owner, const Entry& last, std::span<const uint32_t> allowed) const {
    SampleResult sample =
        fake_sample(last.state, owner.seed, owner.generated++, limits_.vocab, allowed);
    sample.finite = last.finite;
    owner.chosen = sample.token;
    return sample;
  }

  void write(const Span& span, int position, const Entry& written) {
    entry(span, position) = written;
    entry(span, position).decoded = position >= owners_[span.owner].prompt_length;
    if (limits_.retention.window > 0) window_entry(span, position) = written.state;
  }

  // Runs the drafts that follow `last`. The drafter knows of no mask.
  std::vector<Row> run_drafts(const Span& span, Entry last) {
    const Owner& owner = owners_[span.owner];
    std::vector<Row> rows = {{.entry = last}};
    for (int i = 0; i < span.drafts; ++i) {
      const Token right =
          fake_sample(last.state, owner.seed, owner.generated + i, limits_.vocab).token;
      const Token draft = !span.guess.empty() ? span.guess[i]
                          : draft_is_right()  ? right
                                              : (right + 1) % limits_.vocab;
      last = {last.state, chain(last.state, draft), last.finite};
      write(span, owner.length + i, last);
      rows.push_back({draft, last});
    }
    return rows;
  }

  // Samples the rows up to the first wrong draft, and returns how many drafts stood.
  int verify(int slot, Owner& owner, std::span<const Row> rows, std::span<const uint32_t> masks,
             StepResult& result) {
    const size_t words = masks.size() / rows.size();
    size_t count = 0;
    do {
      result.samples.push_back(
          choose(owner, rows[count].entry, masks.subspan(count * words, words)));
      live_states_[slot] = rows[count].entry.state;
      ++count;
    } while (count < rows.size() && rows[count].token == owner.chosen);
    const int stood = static_cast<int>(count) - 1;
    owner.length += stood;
    if (rows.size() > 1) result.accepted.push_back(stood);
    accepted += stood;
    rejected += static_cast<int>(rows.size() - count);
    return stood;
  }

  void run(Step& step) {
    int all_rows = 0;
    for (const Span& span : step.spans) all_rows += span.size;
    StepResult& result =
        step.result = {.seconds = seconds(all_rows), .tiles = {.visited = 2, .skipped = 1}};
    for (const auto& [slot, checkpoint_slot] : step.restores)
      live_states_.at(slot) = checkpoint_slots_.at(checkpoint_slot);
    for (const Span& span : step.spans) run(span, result);
    for (const Resumed& sample : step.resumed) {
      const Deferred deferred = std::exchange(deferred_.at(sample.slot), {});
      expect(deferred.owner == sample.owner && deferred.position == sample.position,
             "nothing was deferred");
      expect(sample.draft_buffer.has_value() == (deferred.rows.size() > 1), "a lost draft buffer");
      expect(!sample.draft_buffer || buffer_owners_.at(*sample.draft_buffer) == sample.owner,
             "a draft buffer was overwritten");
      const size_t rows = sample.allowed.size() / mask_words(limits_.vocab);
      expect(rows <= deferred.rows.size(), "more masks than rows");
      masked += verify(sample.slot, owners_[sample.owner], std::span(deferred.rows).first(rows),
                       sample.allowed, result);
    }
  }

  void run(Span span, StepResult& result) {
    Owner& owner = owners_[span.owner];
    if (owner.length >= 0) {
      expect(owner.length >= span.position && owner.length <= span.position + span.unverified,
             "a gap between spans");
      if (!span.guess.empty())
        span.guess.erase(span.guess.begin(), span.guess.begin() + (owner.length - span.position));
      span.position = owner.length;
    }
    owner.length = span.position + span.size;
    Entry last = read_cache(span);
    auto checkpoint = span.checkpoints.begin();
    for (int i = 0; i < span.size; ++i) {
      const int position = span.position + i;
      const Token token = span.tokens.empty() ? std::exchange(owner.chosen, -1) : span.tokens[i];
      expect(token >= 0, "no token was sampled in this slot");
      last = {last.state, chain(last.state, token), last.finite && token != poison};
      if (token == poison) poison = -1;
      write(span, position, last);
      if (checkpoint != span.checkpoints.end() && checkpoint->position == position + 1) {
        expect(checkpoint->position % limits_.retention.checkpoint_interval == 0,
               "a checkpoint out of step");
        checkpoint_slots_.at((checkpoint++)->state_slot) = last.state;
      }
      if (i < std::ssize(span.score))
        result.samples.emplace_back(fake_score(last.state, span.score[i])).finite = last.finite;
    }
    expect(checkpoint == span.checkpoints.end(), "a checkpoint outside its span");
    live_states_[span.slot] = last.state;
    for (int i = 0; span.pool && i < limits_.pooler.size; ++i)
      result.pooled.push_back(last.finite ? fake_pooled(last.state, i) : NAN);
    const std::vector<Row> rows = run_drafts(span, last);
    if (span.defer) {
      deferred_[span.slot] = {span.owner, span.position + span.size, rows};
      if (span.drafts > 0) buffer_owners_.at(span.draft_buffer) = span.owner;
      for (const Row& row : std::span(rows).subspan(1)) result.deferred_drafts.push_back(row.token);
    } else if (span.sample) {
      const int stood = verify(span.slot, owner, rows, {}, result);
      guessed += span.guess.empty() ? 0 : stood;
    }
  }

  RunnerLimits limits_;
  int page_tokens_;
  std::vector<Entry> entries_;
  std::vector<uint64_t> window_entries_, checkpoint_slots_, live_states_;
  std::vector<Deferred> deferred_;
  std::array<int, kDraftBuffers> buffer_owners_{};
  std::vector<std::pair<int, int>> restores_;
  std::vector<int> slot_owner_;
  std::vector<Owner> owners_;
  std::deque<Step> steps_;
  int ran_ = 0, collected_ = 0;
};

}  // namespace tessera::testing
