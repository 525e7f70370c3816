#include "runtime/device_runner.h"

#include <spdlog/spdlog.h>

#include <algorithm>
#include <stdexcept>
#include <thread>
#include <utility>

namespace tessera {
namespace {

// Several devices are polled, as waiting for one would miss the failure of another. The next step
// is in flight meanwhile.
constexpr std::chrono::microseconds kPollInterval{20};

void expect(bool condition, const char* otherwise) {
  if (!condition) throw std::logic_error(otherwise);
}

bool is_parked(const Choice& choice) { return choice.kind == Choice::Kind::kPark; }

double seconds_now() {
  return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

}  // namespace

// Loading.

DeviceRunner::DeviceRunner(const ModelFiles& files, std::vector<std::unique_ptr<Device>> devices,
                           const Placement& placement, const RunnerOptions& options,
                           FamilyReader read)
    : devices_(std::move(devices)),
      weights_(files, options.quantise),
      family_(read(Settings(files, options.rope), weights_)) {
  const Footprint footprint(shape(), weights_, *devices_.front());
  std::vector<size_t> free(devices_.size());
  std::ranges::transform(devices_, free.begin(), &Device::free_memory);
  limits_ = footprint.fit(placement, options, free);
  memory_ = footprint.budgets(placement, limits_, free);

  threads_ = std::make_unique<DeviceThreads>(devices_.size() > 1 ? devices_.size() : 0,
                                             [this] { close_links(); });
  allocate_working_memory(placement, options);
  weights_.load(placement, devices_, options.threads);
  for (const auto& device : devices_) device->reserve(limits_.step_tokens);
  for (const auto& device : devices_) {
    device->synchronize();
    Origin& origin = origins_.emplace_back(Origin{device->create_event(Timing::kOn)});
    origin.event->record();
    origin.event->wait();
    origin.seconds = seconds_now();
  }
  recount_memory(options);
  const Retention& kept = limits_.retention;
  for (const auto& stage : stages_)
    stage->allocate_cache(options.cache_types(),
                          {limits_.pages, kept.window_pages, kept.saved_states + limits_.slots},
                          options.threads);
}

// Steps in flight still use the memory that is about to be freed.
DeviceRunner::~DeviceRunner() {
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
  const int flights = 2 * limits_.depth;
  Device& first = *devices_.front();
  Device& last = *devices_[placement.stages() - 1];
  samplers_ = std::make_unique<SlotSamplers>(last, limits_.slots, limits_.vocab);
  samples_ = last.allocate(sizeof(SampleResult) * rows);
  last.zero(samples_.get(), sizeof(SampleResult) * rows);
  to_host_ = last.open_port();
  sampled_by_.resize(limits_.slots);
  if (placement.splits_experts())
    remote_experts_ = std::make_unique<RemoteExperts>(first, *devices_.back(), *threads_,
                                                      weights_.sizes().largest_experts(), rows,
                                                      options.staged_copies);
  const size_t token_bytes = sizeof(Token) * limits_.slots;
  for (int i = 0; i + 1 < placement.stages(); ++i) {
    Device& device = *devices_[i];
    const Link::Options onward{crossing_bytes(shape(), rows), 1, options.staged_copies};
    const Link::Options back{token_bytes, flights, options.staged_copies};
    handoffs_.push_back({std::make_unique<Link>(device, *devices_[i + 1], onward),
                         std::make_unique<Link>(last, device, back), device.allocate(token_bytes)});
    device.zero(handoffs_.back().chosen.get(), token_bytes);
  }

  for (int i = 0; i < placement.stages(); ++i) {
    const bool samples = i + 1 == placement.stages();
    const Stage::Setup setup{
        .layers = placement.rows[i].layers,
        .most = batch_limits(limits_),
        .logit_rows = logit_rows(limits_, is_gpu(last.info())),
        .exit_layer = options.early_exit ? shape().last_layer_with_state() : shape().layer_count(),
        .chosen = samples ? samplers_->chosen() : static_cast<Token*>(handoffs_[i].chosen.get()),
        .remote_experts = remote_experts_.get()};
    stages_.push_back(std::make_unique<Stage>(*devices_[i], *family_, setup));
  }
  const Timing timing = options.time_stages ? Timing::kOn : Timing::kOff;
  flights_.resize(flights);
  for (Flight& flight : flights_) {
    flight.samples = last.allocate_host(sizeof(SampleResult) * rows);
    for (const auto& stage : stages_)
      flight.legs.push_back(
          {.began = options.time_stages ? stage->device().create_event(timing) : nullptr,
           .ended = stage->device().create_event(timing)});
  }
}

// The footprint is an estimate, and other programs may have taken memory meanwhile.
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

bool DeviceRunner::has_peers() const {
  if (remote_experts_) return remote_experts_->is_direct();
  return std::ranges::all_of(handoffs_, [](const Handoff& own) { return own.onward->is_direct(); });
}

// The caller's thread.

void DeviceRunner::start(int slot, const Sampling& sampling, KnownTokens known) {
  threads_->post(last_stage(), [this, slot, sampling, prompt_length = known.prompt_length,
                                tokens = std::vector<Token>(known.all.begin(), known.all.end())] {
    samplers_->start(slot, sampling, {tokens, prompt_length});
  });
}

void DeviceRunner::restore(int slot, int block) {
  expect(slot >= 0 && slot < limits_.slots && block >= 0 && block < limits_.retention.saved_states,
         "there is no such slot or saved state");
  for (int i = 0; i <= last_stage(); ++i)
    threads_->post(i, [&cache = stages_[i]->cache(), live = live_block(limits_, slot), block] {
      cache.copy_state(live, block);
    });
}

void DeviceRunner::launch(std::span<const StepSpan> spans) {
  Flight& flight = begin_flight(true);
  flight.rows.assign(spans, limits_);
  for (const StepSpan& span : spans) {
    if (span.tokens.empty())
      flight.awaited_steps = std::max(flight.awaited_steps, sampled_by_[span.slot]);
  }
  if (flight.rows.keep_logits) flight.logit_count = flight.rows.needed.size() * limits_.vocab;
  post_early_stages(flight);
  threads_->post(last_stage(), [this, &flight] { run_last_stage(flight); });
  end_flight(flight);
}

void DeviceRunner::sample_parked(std::span<const ParkedSample> samples) {
  Flight& flight = begin_flight(false);
  expect(!samples.empty() && std::ssize(samples) <= limits_.slots, "no samples, or too many");
  flight.rows.choices.clear();
  std::vector<std::vector<uint32_t>> masks;
  for (const auto& [slot, position, allowed] : samples) {
    expect(slot >= 0 && slot < limits_.slots && std::ssize(allowed) == mask_words(limits_.vocab),
           "a parked sample has no valid slot or mask");
    flight.rows.choices.push_back({.slot = slot, .position = position});
    masks.emplace_back(allowed.begin(), allowed.end());
  }
  post_early_stages(flight);
  threads_->post(last_stage(), [this, &flight, masks = std::move(masks)] {
    Stage& stage = *stages_.back();
    const Tensor logits{stage.logits(), static_cast<int>(masks.size()), limits_.vocab};
    sampling_.clear();
    for (size_t i = 0; i < masks.size(); ++i) {
      const Choice& choice = flight.rows.choices[i];
      sampling_.push_back(samplers_->unpark({choice.slot, choice.position, masks[i]},
                                            logits.data + i * logits.cols));
    }
    stage.device().run(
        SampleOp{logits, stage.upload(sampling_), static_cast<SampleResult*>(samples_.get())});
    end_last_stage(flight);
  });
  end_flight(flight);
}

DeviceRunner::Flight& DeviceRunner::begin_flight(bool forward) {
  const auto others = static_cast<int>(launched_ - collected_) - forward_flights_;
  expect((forward ? forward_flights_ : others) < limits_.depth, "too many steps are in flight");
  Flight& flight = flights_[launched_ % flights_.size()];
  flight.forward = forward;
  flight.awaited_steps = collected_;  // Receiving their tokens cannot block, and frees the links.
  flight.logit_count = 0;
  for (Leg& leg : flight.legs) leg.tiles = {};
  return flight;
}

void DeviceRunner::post_early_stages(Flight& flight) {
  for (int i = 0; i < last_stage(); ++i)
    threads_->post(i, [this, &flight, i] { run_early_stage(flight, i); });
}

void DeviceRunner::end_flight(Flight& flight) {
  flight.enqueued = threads_->mark();
  forward_flights_ += flight.forward ? 1 : 0;
  ++launched_;
  for (const Choice& choice : flight.rows.choices)
    if (choice.kind == Choice::Kind::kSample) sampled_by_[choice.slot] = launched_;
}

// A GPU that waits for one that has failed may wait for ever, so every device is asked.
bool DeviceRunner::has_ended(const Flight& flight) const {
  for (size_t i = 0; devices_.size() > 1 && i < origins_.size(); ++i) origins_[i].event->done();
  return std::ranges::all_of(flight.legs, [](const Leg& leg) { return leg.ended->done(); });
}

bool DeviceRunner::ready() const {
  const Flight& flight = flights_[collected_ % flights_.size()];
  return collected_ < launched_ && threads_->reached(flight.enqueued) && has_ended(flight);
}

StepResult DeviceRunner::collect() {
  expect(collected_ < launched_, "no step is in flight");
  const Flight& flight = flights_[collected_ % flights_.size()];
  threads_->wait(flight.enqueued);
  if (devices_.size() == 1) flight.legs.front().ended->wait();
  while (devices_.size() > 1 && !ready()) std::this_thread::sleep_for(kPollInterval);
  ++collected_;
  forward_flights_ -= flight.forward ? 1 : 0;

  const auto* logits = static_cast<const float*>(flight.logits.get());
  StepResult result{.logits = {logits, logits + flight.logit_count}};
  const auto* samples = static_cast<const SampleResult*>(flight.samples.get());
  result.samples.reserve(flight.rows.choices.size());
  for (size_t i = 0; i < flight.rows.choices.size(); ++i)
    if (!is_parked(flight.rows.choices[i])) result.samples.push_back(samples[i]);
  for (size_t i = 0; i < flight.legs.size(); ++i) {
    const auto& [tiles, began, ended] = flight.legs[i];
    const auto& [origin, seconds] = origins_[i];
    result.tiles.visited += tiles.visited;
    result.tiles.skipped += tiles.skipped;
    if (began && flight.forward)
      result.stages.push_back(
          {seconds + began->seconds_since(*origin), seconds + ended->seconds_since(*origin)});
  }
  return result;
}

// The devices' threads.

void DeviceRunner::run_early_stage(Flight& flight, int index) {
  Stage& stage = *stages_[index];
  Leg& leg = flight.legs[index];
  Handoff& handoff = handoffs_[index];
  if (flight.forward) leg.tiles = stage.begin(flight.rows, {});
  const Piece tokens{handoff.chosen.get(), sizeof(Token) * limits_.slots};
  for (; handoff.steps_returned < flight.awaited_steps; ++handoff.steps_returned)
    handoff.back->receive({&tokens, 1});
  if (flight.forward) {
    if (index > 0) handoffs_[index - 1].onward->receive(stage.arriving());
    if (leg.began) leg.began->record();
    stage.run(flight.rows, {});
  }
  leg.ended->record();
  if (flight.forward) handoff.onward->send(stage.leaving());
}

void DeviceRunner::run_last_stage(Flight& flight) {
  Stage& stage = *stages_.back();
  Leg& leg = flight.legs.back();
  if (flight.logit_count > flight.logit_room) {
    flight.logits = stage.device().allocate_host(sizeof(float) * flight.logit_count);
    flight.logit_room = flight.logit_count;
  }
  sampling_.clear();
  for (const auto [kind, slot, position, known] : flight.rows.choices)
    sampling_.push_back(kind == Choice::Kind::kScore    ? samplers_->scoring_row(slot, known)
                        : kind == Choice::Kind::kSample ? samplers_->sampling_row(slot, position)
                                                        : SampleRow{});
  leg.tiles = stage.begin(flight.rows, sampling_);
  if (!handoffs_.empty()) handoffs_.back().onward->receive(stage.arriving());
  if (leg.began) leg.began->record();
  stage.run(flight.rows, [&](Tensor logits, int first) { sample(flight, logits, first); });
  end_last_stage(flight);
}

// `logits` are those of the needed rows from `first` on.
void DeviceRunner::sample(const Flight& flight, Tensor logits, int first) {
  const Stage& stage = *stages_.back();
  if (flight.rows.keep_logits)
    stage.device().download(
        static_cast<float*>(flight.logits.get()) + ptrdiff_t{first} * logits.cols, logits.data,
        sizeof(float) * logits.rows * logits.cols);
  const auto choices = std::span(flight.rows.choices).subspan(first, logits.rows);
  for (size_t i = 0; i < choices.size(); ++i)
    if (is_parked(choices[i])) samplers_->park(choices[i].slot, logits.data + i * logits.cols);
  if (!std::ranges::all_of(choices, is_parked))
    stage.device().run(SampleOp{logits, stage.sampling() + first,
                                static_cast<SampleResult*>(samples_.get()) + first});
}

void DeviceRunner::end_last_stage(Flight& flight) {
  const Piece tokens{samplers_->chosen(), sizeof(Token) * limits_.slots};
  for (const Handoff& handoff : handoffs_) handoff.back->send({&tokens, 1});
  const std::vector<Choice>& choices = flight.rows.choices;
  if (!std::ranges::all_of(choices, is_parked))
    to_host_->deposit(flight.samples.get(), samples_.get(), sizeof(SampleResult) * choices.size());
  flight.legs.back().ended->record();
}

}  // namespace tessera
