#include "runtime/stage.h"

#include <algorithm>

#include "kernels/collective/rank_group.h"
#include "models/step/pooling.h"

namespace tessera {
namespace {

constexpr size_t kInputAlignment = 16;

size_t input_bytes(const Stage::Setup& setup) {
  return (2 * sizeof(Token) + sizeof(int32_t) + sizeof(SampleRow)) * setup.most.rows +
         sizeof(Guess) * setup.most.spans + sizeof(Token) * setup.guessed_tokens +
         5 * kInputAlignment;
}

// Appends `items` to `packed`, and gives the address that they will have once it is at `device`.
template <class Items>
auto pack(const Items& items, std::vector<std::byte>& packed, const Buffer& device) {
  const size_t offset = (packed.size() + kInputAlignment - 1) / kInputAlignment * kInputAlignment;
  const std::span<const std::byte> bytes = std::as_bytes(std::span(items));
  packed.resize(offset + bytes.size());
  std::ranges::copy(bytes, packed.data() + offset);
  return reinterpret_cast<const typename Items::value_type*>(
      static_cast<const std::byte*>(device.get()) + offset);
}

}  // namespace

Stage::Stage(Device& device, const Family& family, const ModelShape& shape, const Setup& setup,
             const Stage* target)
    : device_(device),
      family_(family),
      shape_(shape),
      setup_(setup),
      target_(target),
      batches_(device, shape, setup.layers, setup.most,
               target != nullptr ? &target->batches_ : nullptr),
      workspace_(device, shape, setup.most, is_last() ? setup.logit_rows : 0,
                 target != nullptr ? &target->workspace_ : nullptr),
      input_memory_(device.allocate(input_bytes(setup))),
      image_writer_(device, {static_cast<float*>(workspace_.projection.get()),
                             static_cast<int>(int64_t{setup.most.rows} * shape.projection_width /
                                              shape.hidden_size),
                             shape.hidden_size}) {}

void Stage::allocate_cache(CacheTypes types, PoolSizes sizes, int threads) {
  cache_ = std::make_unique<CacheMemory>(device_, shape_, setup_.layers, types, sizes);
  std::vector<HostRows::Target> targets;
  for (size_t i = 0; i < shape_.host_tables.size(); ++i) {
    const HostTable* table = shape_.host_tables[i];
    if (setup_.layers.contains(table->layer()))
      targets.push_back({table, workspace_.host_rows[i].get()});
  }
  if (!targets.empty())
    host_rows_ = std::make_unique<HostRows>(device_, targets, setup_.pending, setup_.most, threads);
}

void Stage::start(int slot, std::span<const Token> known) {
  if (host_rows_) host_rows_->start(slot, known);
}

void Stage::begin(const StepRows& rows, std::span<const SampleRow> sampling) {
  upload_inputs(rows, rows.needed, sampling, setup_.pending);
  assign_batches(rows, rows.needed, setup_.pending);
}

void Stage::follow(const StepRows& rows, const PendingTokens& pending, Tensor hidden) {
  upload_inputs(rows, {}, {}, pending);
  inputs_.exit_layer = setup_.exit_layer;
  inputs_.target_hidden = hidden;
  assign_batches(rows, {}, pending);
  run(rows, {});
}

// Tokens are packed first, so that a replayed graph finds them at the address it captured.
void Stage::upload_inputs(const StepRows& rows, std::span<const int32_t> needed,
                          std::span<const SampleRow> sampling, const PendingTokens& pending) {
  const bool keeps_hidden = shape_.drafter != nullptr && shape_.drafter->reads_hidden &&
                            shape_.drafter->role.has_cache && !shape_.taps;
  const bool all_prefill = rows.scoring || needs_whole_prompts(shape_.pooler);
  const bool all_go_on = all_prefill || rows.verifies || (keeps_hidden && needed.empty());
  packed_.clear();
  inputs_ = {.rows = static_cast<int>(rows.tokens.size()),
             .tokens = pack(rows.tokens, packed_, input_memory_),
             .chosen = pending.data(),
             .needed = static_cast<int>(needed.size()),
             .needed_rows = pack(rows.needed, packed_, input_memory_),
             .needed_tokens = pack(rows.needed_tokens, packed_, input_memory_),
             .exit_layer = all_go_on ? shape_.layer_count() : setup_.exit_layer,
             .phase = rows.phase,
             .exit_phase = all_prefill ? Phase::kPrefill : Phase::kDecode,
             .remote_experts = setup_.remote_experts,
             .rank = rank_,
             .vocab = rows.vocab,
             .keeps_hidden = keeps_hidden,
             .block = !rows.drafts_at_depth.empty(),
             .target_cache = target_ != nullptr ? &target_->cache() : nullptr};
  if (target_ == nullptr) images_ = rows.images;
  if (!images_.empty())
    inputs_.place_images = [this](Tensor x) { image_writer_.embed(images_, x); };
  sampling_ = pack(sampling, packed_, input_memory_);
  const Token* guessed = pack(rows.guessed, packed_, input_memory_);
  std::vector<Guess> guesses;
  guesses.reserve(rows.guesses.size());
  for (const auto [slot, position, start, drafts] : rows.guesses)
    guesses.push_back(
        {pending.position(slot), position, guessed + start, drafts, pending.drafts(slot)});
  const PlaceDraftsOp place{pack(guesses, packed_, input_memory_),
                            static_cast<int>(guesses.size())};
  device_.upload(input_memory_.get(), packed_.data(), packed_.size());
  if (place.count > 0) device_.run(place);
}

void Stage::assign_batches(const StepRows& rows, std::span<const int32_t> needed,
                           const PendingTokens& pending) {
  spans_ = rows.spans;
  for (BatchSpan& span : spans_)
    if (span.unverified > 0) span.device_position = pending.position(span.slot.value_or(0));
  for (const int i : rows.after_drafts)
    spans_[i].accepted = pending.accepted(spans_[i].slot.value_or(0));
  device_.set_phase(rows.phase);
  const bool only_windows = !rows.images.empty() && rows.images.front().image->attention ==
                                                        ImageAttention::kBidirectionalInWindows;
  batches_.assign(spans_, rows.phase, needed, inputs_.exit_layer, only_windows);
}

void Stage::upload(std::span<const SampleRow> sampling) {
  device_.set_phase(Phase::kDecode);
  device_.upload(input_memory_.get(), sampling.data(), sampling.size_bytes());
  sampling_ = static_cast<const SampleRow*>(input_memory_.get());
}

TileCounts Stage::run(const StepRows& rows, const LogitsSink& sink) {
  if (host_rows_) host_rows_->request(rows);
  Step step(device_, shape_, workspace_, batches_, *cache_, inputs_);
  if (rows.has_graph) {
    run_decode_graph(step, rows.has_drafts);
    if (is_last() && inputs_.needed > 0)
      sink({logits(), static_cast<int>(rows.choices.size()), rows.vocab}, 0);
  } else {
    outputs_ = run_layers(step);
    if (is_last()) run_logits(step, rows, sink);
  }
  for (const auto [to, from] : rows.end_checkpoints) cache_->copy_state(to, from);
  return batches_.tiles();
}

void Stage::run_logits(Step& step, const StepRows& rows, const LogitsSink& sink) {
  for (int first = 0; first < inputs_.needed; first += setup_.logit_rows) {
    const int count = std::min(setup_.logit_rows, inputs_.needed - first);
    const Tensor x = some_rows(outputs_.residual, first, count);
    const Tensor logits = pools(shape_.pooler) ? family_.pooled(step, x) : family_.logits(step, x);
    step.flush();
    if (!inputs_.block) sink(logits, first);
    // Blocks have few enough drafts for one tile. Each is sampled before the next is scored.
    for (int row = 0; const int drafts : rows.drafts_at_depth) {
      const Tensor scored = family_.draft_logits(step, some_rows(logits, row, drafts), row);
      step.flush();
      sink(scored, row);
      row += drafts;
    }
  }
}

void Stage::run_decode_graph(Step& step, bool has_drafts) {
  const bool follows = inputs_.needed == 0;
  uint64_t kind = 0;
  for (const bool trait : {has_drafts, target_ != nullptr, follows, inputs_.vocab < shape_.vocab})
    kind = 2 * kind + (trait ? 1 : 0);
  const uint64_t key = kind << 32 | inputs_.rows;
  const auto ops = [&] {
    const Tensor x = (graph_outputs_[key] = run_layers(step)).residual;
    if (is_last() && !follows) family_.logits(step, x);
  };
  rank_ != nullptr ? rank_->replay(key, ops) : device_.replay(key, ops);
  outputs_ = graph_outputs_[key];
}

Stage::Outputs Stage::run_layers(Step& step) {
  const auto [first, end] = setup_.layers;
  Tensor x = first == 0 ? family_.embed(step) : step.new_residual(shape_.residual_width);
  for (int layer = first; layer < end; ++layer) {
    if (host_rows_ && layer == host_rows_->first_layer())
      device_.graph_break([this] { host_rows_->deliver(); });
    if (!images_.empty() && layer > 0 && layer <= images_.front().image->deepstack) {
      step.flush();
      image_writer_.add_deepstack(images_, layer, x);
    }
    step.enter_layer(layer, x);
    x = family_.layer(step, layer, x);
    if (!step.output_is_needed()) return {{}, step.hidden({})};
    x = step.needed_rows(x);
  }
  const Tensor hidden = step.hidden(x);
  if (is_last() && shape_.pooler.pooling == Pooling::kMean && pools(shape_.pooler))
    return {step.mean_rows(x)};
  if (is_last()) return {inputs_.needed > 0 ? step.leave_layers(x) : Tensor{}, hidden};
  step.flush();
  return {x};
}

std::vector<Piece> Stage::crossing(void* residual) const {
  const size_t column_bytes = sizeof(float) * inputs_.rows;
  std::vector<Piece> pieces = {{residual, column_bytes * shape_.residual_width}};
  for (size_t i = 0; i < workspace_.carried.size(); ++i)
    pieces.push_back({workspace_.carried[i].all.get(), column_bytes * shape_.carried_widths[i]});
  return pieces;
}

}  // namespace tessera
