#include "runtime/device_runner.h"

#include <spdlog/spdlog.h>

#include <algorithm>
#include <stdexcept>
#include <thread>
#include <utility>

#include "kernels/collective/rank_group.h"
#include "kernels/device/sleeper.h"
#include "kernels/sampling/filters.h"
#include "models/step/pooling.h"
#include "runtime/decode_buckets.h"

namespace tessera {
namespace {

void expect(bool condition, const char* otherwise) {
  if (!condition) throw std::logic_error(otherwise);
}

bool is_deferred(const Choice& choice) { return choice.kind == Choice::Kind::kDefer; }
bool is_deferred_draft(const Choice& choice) { return is_deferred(choice) && choice.drafts > 0; }
bool is_verified(const Choice& choice) { return choice.kind == Choice::Kind::kVerify; }

double seconds_now() {
  return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

}  // namespace

// Loading.

DeviceRunner::DeviceRunner(const ModelFiles& files, std::vector<std::unique_ptr<Device>> devices,
                           const Placement& placement, const RunnerOptions& options,
                           FamilyReader read)
    : devices_(std::move(devices)), model_(files, options, read) {
  const Footprint footprint(shape(), model_.weights, *devices_.front());
  std::vector<size_t> free(devices_.size());
  std::ranges::transform(devices_, free.begin(), &Device::free_memory);
  limits_ = footprint.fit(placement, options, free);
  memory_ = footprint.budgets(placement, limits_, free);

  threads_ = std::make_shared<DeviceThreads>(devices_.size() > 1 ? devices_.size() : 0,
                                             [this] { close_links(); });
  if (options.may_sleep && devices_.size() == 1 && placement.offloaded.empty())
    sleeper_ = devices_.front()->enable_sleep();
  load(placement, options);
}

DeviceRunner::DeviceRunner(const ModelFiles& files, std::unique_ptr<Device> device,
                           const RunnerOptions& options, const RankSetup& setup)
    : model_(files, options, read_family, setup.shard),
      limits_(setup.limits),
      first_thread_(setup.shard.rank()),
      threads_(setup.threads) {
  devices_.push_back(std::move(device));
  load({{{devices_.front()->info().name, {0, shape().layer_count()}}}}, options);
}

void DeviceRunner::load(const Placement& placement, const RunnerOptions& options) {
  const auto set_contents = [this](Contents contents) {
    if (sleeper_ != nullptr) sleeper_->set_contents(contents);
  };
  allocate_working_memory(placement, options);
  if (!placement.offloaded.empty())
    offload_ = devices_.front()->open_offload({options.threads, !options.prompts_reuse_replies});
  set_contents(Contents::kConstant);
  model_.weights.load(placement, devices_, options.threads, offload_.get());
  set_contents(Contents::kState);
  for (const auto& device : devices_) device->reserve(limits_.step_tokens);
  for (const auto& device : devices_) {
    device->synchronize();
    Origin& origin = origins_.emplace_back(Origin{device->create_event(Timing::kOn)});
    origin.event->record();
    origin.event->wait();
    origin.seconds = seconds_now();
  }
  recount_memory(options);
  limits_.drafting.step_cost = model_.draft_step_cost();
  // On a CPU, idle rows would cost as much as real ones.
  pads_ = options.pad_on_cpu || placement.is_all_in_vram();
  const int idle = pads_ && needs_padding(limits_) ? 1 : 0;
  const Retention& kept = limits_.retention;
  const PoolSizes sizes{limits_.pages + idle, kept.window_pages + idle,
                        kept.checkpoint_slots + limits_.slots + idle, limits_.slots,
                        limits_.max_drafts};
  set_contents(Contents::kDisposable);
  for (const auto& stage : stages_)
    stage->allocate_cache(options.cache_types(), sizes, options.threads);
  if (drafter_) drafter_->allocate_cache(options.cache_types(), sizes, limits_.slots);
  set_contents(Contents::kState);
  if (offload_)
    offload_->reserve(limits_.decode_rows(),
                      spare_vram(devices_.front()->free_memory(), limits_, shape(), options));
}

void DeviceRunner::join(Rank& rank) {
  rank_ = &rank;
  stages_.front()->join(rank);
  if (drafter_) drafter_->stage().join(rank);
}

DeviceRunner::~DeviceRunner() { drain(); }

void DeviceRunner::drain() {
  threads_->stop();
  for (const auto& device : devices_) {
    try {
      device->synchronize();
    } catch (const std::exception& error) {
      spdlog::debug("while closing {}: {}", device->info().name, error.what());
    }
  }
}

void DeviceRunner::allocate_working_memory(const Placement& placement,
                                           const RunnerOptions& options) {
  const int rows = limits_.step_tokens;
  const int max_in_flight = (kMaxPasses + 2) * limits_.depth;  // With drafting and sampling.
  Device& first = *devices_.front();
  Device& last = *devices_[placement.stages() - 1];
  samplers_ = std::make_unique<SlotSamplers>(last, limits_);
  const size_t sample_bytes = sizeof(SampleResult) * (pools(limits_.pooler) ? 1 : rows);
  samples_ = last.allocate(sample_bytes);
  last.zero(samples_.get(), sample_bytes);
  to_host_ = last.open_port();
  sampled_by_.resize(limits_.slots);
  histories_.resize(batch_limits(limits_).spans);
  if (placement.splits_experts())
    remote_experts_ = std::make_unique<RemoteExperts>(first, *devices_.back(), *threads_,
                                                      model_.weights.sizes().largest_experts(),
                                                      rows, options.staged_copies);
  const size_t token_bytes = PendingTokens::bytes(limits_);
  for (int i = 0; i + 1 < placement.stages(); ++i) {
    Device& device = *devices_[i];
    const Link::Options onward{crossing_bytes(shape(), rows), 1, options.staged_copies};
    const Link::Options back{token_bytes, max_in_flight, options.staged_copies};
    handoffs_.push_back({std::make_unique<Link>(device, *devices_[i + 1], onward),
                         std::make_unique<Link>(last, device, back), device.allocate(token_bytes)});
    device.zero(handoffs_.back().pending.get(), token_bytes);
  }

  for (int i = 0; i < placement.stages(); ++i) {
    const bool samples = i + 1 == placement.stages();
    const Stage::Setup setup{
        .layers = placement.rows[i].layers,
        .most = batch_limits(limits_),
        .logit_rows = logit_rows(limits_, is_gpu(last.info())),
        .exit_layer = options.early_exit ? shape().last_layer_with_state() : shape().layer_count(),
        .pending =
            samples ? samplers_->pending() : PendingTokens(limits_, handoffs_[i].pending.get()),
        .remote_experts = remote_experts_.get(),
        .guessed_tokens = limits_.slots * (limits_.depth + 1) * limits_.max_drafts};
    stages_.push_back(std::make_unique<Stage>(*devices_[i], *model_.family, shape(), setup));
    if (samples && model_.drafter)
      drafter_ = std::make_unique<Drafter>(*model_.drafter, *shape().drafter, *stages_[i], setup);
  }
  const Timing timing = options.time_stages ? Timing::kOn : Timing::kOff;
  in_flight_.resize(max_in_flight);
  for (Pass& pass : in_flight_) {
    pass.samples = last.allocate_host(sample_bytes);
    if (pools(limits_.pooler)) {
      pass.logit_count = static_cast<size_t>(limits_.slots) * limits_.pooler.size;
      pass.reserve_logits(last);
    }
    pass.pending = last.allocate_host(token_bytes);
    for (const auto& stage : stages_)
      pass.stage_runs.push_back(
          {.began = options.time_stages ? stage->device().create_event(timing) : nullptr,
           .ended = stage->device().create_event(timing)});
  }
}

// Replaces the footprint's estimate of working memory with what is in use, if that is more. Other
// programs may also have taken memory meanwhile.
void DeviceRunner::recount_memory(const RunnerOptions& options) {
  bool grown = false;
  for (MemoryBudget& memory : memory_) {
    const auto& device = *std::ranges::find(devices_, memory.device,
                                            [](const auto& own) { return own->info().name; });
    const size_t used = memory.free - std::min(memory.free, device->free_memory());
    if (!memory.gpu || used <= memory.weights + memory.working) continue;
    memory.working = used - memory.weights;
    grown = true;
  }
  if (grown) limits_ = fit_pool(limits_, shape(), options, memory_);
}

void DeviceRunner::close_links() {
  for (const Handoff& handoff : handoffs_) {
    handoff.onward->close();
    handoff.back->close();
  }
  if (remote_experts_) remote_experts_->close();
}

LoadReport DeviceRunner::report() const {
  const auto is_direct = [](const Handoff& own) { return own.onward->is_direct(); };
  return {
      {&shape()},
      memory_,
      offload_.get(),
      sleeper_,
      remote_experts_ ? remote_experts_->is_direct() : std::ranges::all_of(handoffs_, is_direct)};
}

ExpertCacheCounts DeviceRunner::expert_cache() const {
  return offload_ ? offload_->counts() : ExpertCacheCounts{};
}

// The caller's thread.

std::vector<DeviceCopier::Source> DeviceRunner::caches() const {
  std::vector<DeviceCopier::Source> sources;
  sources.reserve(stages_.size());
  for (const auto& stage : stages_) sources.push_back({&stage->device(), {&stage->cache()}});
  if (drafter_) sources.back().caches.push_back(&drafter_->stage().cache());
  return sources;
}

BlockCopier* DeviceRunner::copier() {
  if (copier_) return copier_.get();
  threads_->wait(threads_->mark());
  copier_ = std::make_unique<DeviceCopier>(caches(), *threads_);
  return copier_.get();
}

void DeviceRunner::start(int slot, const Sampling& sampling, KnownTokens known) {
  histories_.at(slot) = {};
  if (pools(limits_.pooler) && shape().host_tables.empty()) return;
  const auto tokens = std::make_shared<std::vector<Token>>(known.all.begin(), known.all.end());
  for (int i = 0; i <= last_stage(); ++i)
    post_to(i, [&stage = *stages_[i], slot, tokens] { stage.start(slot, *tokens); });
  if (pools(limits_.pooler)) return;
  post_to(last_stage(), [this, slot, sampling, tokens, prompt = known.prompt_length] {
    samplers_->start(slot, sampling, {*tokens, prompt});
  });
}

void DeviceRunner::restore(int slot, int checkpoint_slot) {
  expect(slot >= 0 && slot < limits_.slots && checkpoint_slot >= 0 &&
             checkpoint_slot < limits_.retention.checkpoint_slots,
         "there is no such slot or checkpoint");
  const auto restore_on = [&](int thread, const Stage& stage) {
    post_to(thread, [&cache = stage.cache(), live = live_state_slot(limits_, slot),
                     checkpoint_slot] { cache.copy_state(live, checkpoint_slot); });
  };
  for (int i = 0; i <= last_stage(); ++i) restore_on(i, *stages_[i]);
  if (drafter_) restore_on(last_stage(), drafter_->stage());
}

void DeviceRunner::launch(std::span<const StepSpan> spans) {
  expect(forward_in_flight_ < limits_.depth, "too many steps are in flight");
  const bool keep_logits = std::ranges::any_of(spans, &StepSpan::keep_logits);
  for (const std::span<const StepSpan> own : split_into_passes(spans, limits_, histories_)) {
    if (std::ranges::any_of(own, &StepSpan::neural_drafts)) launch_drafts(own, keep_logits);
    Pass& pass = begin_pass(Pass::Kind::kForward, &own.back() == &spans.back());
    pass.rows.assign(own, limits_, histories_, pads_);
    for (const StepSpan& span : own) {
      if (span.tokens.empty() || span.drafts > 0)
        pass.awaited_passes = std::max(pass.awaited_passes, sampled_by_[span.slot]);
    }
    if (keep_logits) pass.logit_count = pass.rows.choices.size() * limits_.vocab;
    if (pools(limits_.pooler)) pass.logit_count = pass.rows.needed.size() * limits_.pooler.size;
    post(pass, [this, &pass] { run_last_stage(pass); });
  }
  ++forward_in_flight_;
}

void DeviceRunner::launch_drafts(std::span<const StepSpan> spans, bool keep_logits) {
  Pass& pass = begin_pass(Pass::Kind::kDraft, false);
  drafter_->plan(spans, limits_, histories_, pads_, pass.drafts);
  for (const StepRows& step : pass.drafts.steps)
    pass.logit_count += keep_logits ? step.choices.size() * step.vocab : 0;
  post(pass, [this, &pass] { run_drafter(pass); });
  for (const Choice& choice : pass.drafts.steps.front().choices)
    sampled_by_[choice.slot] = launched_;
}

void DeviceRunner::sample_deferred(std::span<const DeferredSample> samples) {
  expect(sampling_in_flight_ < limits_.depth, "too many steps are in flight");
  Pass& pass = begin_pass(Pass::Kind::kSample, true);
  const int words = mask_words(limits_.vocab);
  std::vector<uint32_t> masks;
  for (const auto& [slot, position, allowed, buffer] : samples) {
    const auto rows = static_cast<int>(allowed.size() / words);
    expect(slot >= 0 && slot < limits_.slots && allowed.size() % words == 0 && rows > 0 &&
               rows <= (buffer ? 1 + std::min(kMaxDeferredDrafts, limits_.max_drafts) : 1),
           "a deferred sample has no valid slot or mask");
    for (int row = 0; row < rows; ++row)
      pass.rows.choices.push_back({.kind = buffer ? Choice::Kind::kVerify : Choice::Kind::kSample,
                                   .slot = slot,
                                   .position = position,
                                   .drafts = row,
                                   .draft_buffer = buffer.value_or(0)});
    masks.insert(masks.end(), allowed.begin(), allowed.end());
  }
  expect(!samples.empty() && std::ssize(pass.rows.choices) <= limits_.verify_rows(),
         "no samples, or too many");
  post(pass, [this, &pass, masks = std::move(masks)] { sample_masked(pass, masks); });
  ++sampling_in_flight_;
}

DeviceRunner::Pass& DeviceRunner::begin_pass(Pass::Kind kind, bool ends_step) {
  Pass& pass = in_flight_[launched_ % in_flight_.size()];
  pass.kind = kind;
  pass.ends_step = ends_step;
  pass.launched_at = seconds_now();
  pass.rows.choices.clear();
  // Collected passes have ended, so receiving their tokens cannot block. It frees the back links.
  pass.awaited_passes = collected_;
  pass.logit_count = 0;
  for (StageRun& stage_run : pass.stage_runs) stage_run.tiles = {};
  return pass;
}

void DeviceRunner::post(Pass& pass, std::function<void()> last_stage_work) {
  for (int i = 0; i < last_stage(); ++i) post_to(i, [this, &pass, i] { run_early_stage(pass, i); });
  post_to(last_stage(), [this, &pass, work = std::move(last_stage_work)] {
    work();
    end_last_stage(pass);
  });
  pass.enqueued = threads_->mark();
  ++launched_;
  for (const Choice& choice : pass.rows.choices)
    if (choice.samples()) sampled_by_[choice.slot] = launched_;
}

const DeviceRunner::Pass& DeviceRunner::end_of_oldest_step() const {
  uint64_t number = collected_;
  while (number + 1 < launched_ && !in_flight(number).ends_step) ++number;
  return in_flight(number);
}

// A GPU that waits for one that has failed may wait for ever, so every device is asked.
bool DeviceRunner::has_ended(const Pass& pass) const {
  for (size_t i = 0; devices_.size() > 1 && i < origins_.size(); ++i) origins_[i].event->done();
  return std::ranges::all_of(pass.stage_runs,
                             [](const StageRun& stage_run) { return stage_run.ended->done(); });
}

bool DeviceRunner::ready() const {
  const Pass& last = end_of_oldest_step();
  return collected_ < launched_ && threads_->reached(last.enqueued) && has_ended(last);
}

StepResult DeviceRunner::collect() {
  expect(collected_ < launched_, "no step is in flight");
  const Pass& last = end_of_oldest_step();
  threads_->wait(last.enqueued);
  if (devices_.size() == 1) last.stage_runs.front().ended->wait();
  while (devices_.size() > 1 && !ready()) std::this_thread::sleep_for(kPollInterval);
  --(last.kind == Pass::Kind::kForward ? forward_in_flight_ : sampling_in_flight_);

  const double began = std::max(last_end_, in_flight(collected_).launched_at);
  last_end_ = seconds_now();
  StepResult result{.seconds = last_end_ - began};
  for (const Pass* pass = nullptr; pass != &last;) {
    Pass& own = in_flight_[collected_++ % in_flight_.size()];
    add_results(own, result);
    own.rows.images.clear();
    pass = &own;
  }
  return result;
}

void DeviceRunner::add_results(const Pass& pass, StepResult& result) const {
  const auto* logits = static_cast<const float*>(pass.logits.get());
  auto& kept = pools(limits_.pooler)             ? result.pooled
               : pass.kind == Pass::Kind::kDraft ? result.draft_logits
                                                 : result.logits;
  kept.insert(kept.end(), logits, logits + pass.logit_count);
  const PendingTokens pending(limits_, pass.pending.get());
  const auto* samples = static_cast<const SampleResult*>(pass.samples.get());
  result.samples.reserve(result.samples.size() + pass.rows.choices.size());
  for (size_t i = 0; i < pass.rows.choices.size(); ++i) {
    const Choice& choice = pass.rows.choices[i];
    if (is_deferred_draft(choice))
      result.deferred_drafts.push_back(pending.tokens(choice.slot)[choice.drafts]);
    if (is_deferred(choice)) continue;
    const bool first_draft = choice.drafts == 1;
    if (first_draft) result.accepted.push_back(0);
    if (choice.drafts > 0 && samples[i].rejected) continue;
    if (choice.drafts > 0) ++result.accepted.back();
    result.samples.push_back(samples[i]);
  }
  for (size_t i = 0; i < pass.stage_runs.size(); ++i) {
    const auto& [tiles, began, ended] = pass.stage_runs[i];
    const auto& [origin, seconds] = origins_[i];
    result.tiles.visited += tiles.visited;
    result.tiles.skipped += tiles.skipped;
    if (!began || pass.kind != Pass::Kind::kForward) continue;
    if (i == result.stages.size())
      result.stages.push_back({seconds + began->seconds_since(*origin)});
    result.stages[i].ended = seconds + ended->seconds_since(*origin);
  }
}

// The devices' threads.

void DeviceRunner::run_early_stage(Pass& pass, int index) {
  Stage& stage = *stages_[index];
  StageRun& stage_run = pass.stage_runs[index];
  Handoff& handoff = handoffs_[index];
  const Piece tokens{handoff.pending.get(), PendingTokens::bytes(limits_)};
  for (; handoff.passes_returned < pass.awaited_passes; ++handoff.passes_returned)
    handoff.back->receive({&tokens, 1});
  const bool forward = pass.kind == Pass::Kind::kForward;
  if (forward) {
    stage.begin(pass.rows, {});
    if (index > 0) handoffs_[index - 1].onward->receive(stage.arriving());
    if (stage_run.began) stage_run.began->record();
    stage_run.tiles = stage.run(pass.rows, {});
  }
  stage_run.ended->record();
  if (forward) handoff.onward->send(stage.leaving());
}

float* DeviceRunner::Pass::reserve_logits(Device& device) {
  if (logit_count > logit_capacity) {
    logits = device.allocate_host(sizeof(float) * logit_count);
    logit_capacity = logit_count;
  }
  return logit_count > 0 ? static_cast<float*>(logits.get()) : nullptr;
}

void DeviceRunner::run_last_stage(Pass& pass) {
  Stage& stage = *stages_.back();
  StageRun& stage_run = pass.stage_runs.back();
  if (drafter_) drafter_->remember_pending();
  begin_sampling(stage, pass.rows);
  if (!handoffs_.empty()) handoffs_.back().onward->receive(stage.arriving());
  if (stage_run.began) stage_run.began->record();
  stage_run.tiles = run_sampling(stage, pass.rows, pass.reserve_logits(stage.device()));
  if (std::ranges::any_of(pass.rows.choices, is_verified)) verify(stage);
  if (drafter_) drafter_->follow(pass.rows, stage.hidden());
}

void DeviceRunner::run_drafter(Pass& pass) {
  Stage& stage = drafter_->stage();
  float* kept_logits = pass.reserve_logits(stage.device());
  for (const auto [to, from] : pass.drafts.copies) stage.cache().copy_state(to, from);
  for (const StepRows& step : pass.drafts.steps) {
    begin_sampling(stage, step);
    run_sampling(stage, step, kept_logits);
    if (kept_logits != nullptr) kept_logits += step.choices.size() * step.vocab;
  }
}

void DeviceRunner::sample_masked(Pass& pass, std::span<const uint32_t> masks) {
  Stage& stage = *stages_.back();
  const std::vector<Choice>& choices = pass.rows.choices;
  const Tensor logits{stage.logits(), static_cast<int>(choices.size()), limits_.vocab};
  const size_t words = mask_words(limits_.vocab);
  sampling_.clear();
  for (size_t i = 0; i < choices.size(); ++i)
    sampling_.push_back(samplers_->resume(choices[i], masks.subspan(i * words, words),
                                          logits.data + i * logits.cols));
  stage.upload(sampling_);
  sample(stage, logits, 0);
  if (std::ranges::any_of(choices, is_verified)) verify(stage);
}

void DeviceRunner::begin_sampling(Stage& stage, const StepRows& rows) {
  sampling_.clear();
  for (const Choice& choice : rows.choices) sampling_.push_back(samplers_->row(choice));
  stage.begin(rows, sampling_);
}

TileCounts DeviceRunner::run_sampling(Stage& stage, const StepRows& rows, float* kept_logits) {
  return stage.run(rows, [&](Tensor logits, int first) {
    if (kept_logits != nullptr)
      stage.device().download(kept_logits + ptrdiff_t{first} * logits.cols, logits.data,
                              sizeof(float) * logits.rows * logits.cols);
    if (pools(limits_.pooler)) return;
    const auto choices = std::span(rows.choices).subspan(first, logits.rows);
    for (size_t i = 0; i < choices.size(); ++i)
      if (is_deferred(choices[i])) samplers_->defer(choices[i], logits.data + i * logits.cols);
    if (!std::ranges::all_of(choices, is_deferred)) sample(stage, logits, first);
  });
}

void DeviceRunner::sample(const Stage& stage, Tensor logits, int first) {
  stage.device().run(
      SampleOp{logits, stage.sampling() + first, static_cast<SampleResult*>(samples_.get()) + first,
               std::ranges::any_of(std::span(sampling_).subspan(first, logits.rows), has_filters)});
}

void DeviceRunner::verify(const Stage& stage) {
  stage.device().run(VerifyOp{stage.sampling(), static_cast<SampleResult*>(samples_.get()),
                              static_cast<int>(sampling_.size())});
}

void DeviceRunner::end_last_stage(Pass& pass) {
  const Piece tokens{samplers_->pending().data(), samplers_->pending().bytes()};
  for (const Handoff& handoff : handoffs_) handoff.back->send({&tokens, 1});
  // Every rank samples, but unlike cards could choose different tokens.
  if (rank_ != nullptr) rank_->broadcast(tokens);
  const std::vector<Choice>& choices = pass.rows.choices;
  if (!std::ranges::all_of(choices, is_deferred))
    to_host_->deposit(pass.samples.get(), samples_.get(), sizeof(SampleResult) * choices.size());
  if (std::ranges::any_of(choices, is_deferred_draft))
    to_host_->deposit(pass.pending.get(), samplers_->pending().data(),
                      samplers_->pending().bytes());
  pass.stage_runs.back().ended->record();
}

}  // namespace tessera
