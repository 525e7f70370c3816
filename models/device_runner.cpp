#include "models/device_runner.h"

#include <spdlog/spdlog.h>

#include <algorithm>
#include <limits>
#include <stdexcept>
#include <utility>

namespace tessera {
namespace {

constexpr size_t kInputAlignment = 16;

size_t input_bytes(int rows) {
  return (2 * sizeof(Token) + sizeof(int32_t) + sizeof(SampleRow)) * rows + 3 * kInputAlignment;
}

// Appends `items` to `packed`, and gives the address that they will have once it is at `device`.
template <typename T>
const T* pack(const std::vector<T>& items, std::vector<std::byte>& packed, const Buffer& device) {
  const size_t offset = (packed.size() + kInputAlignment - 1) / kInputAlignment * kInputAlignment;
  const std::span<const std::byte> bytes = std::as_bytes(std::span(items));
  packed.resize(offset + bytes.size());
  std::ranges::copy(bytes, packed.data() + offset);
  return reinterpret_cast<const T*>(static_cast<const std::byte*>(device.get()) + offset);
}

int length_of(const StepSpan& span) { return std::max(1, static_cast<int>(span.tokens.size())); }

void expect(bool condition, const char* otherwise) {
  if (!condition) throw std::logic_error(otherwise);
}

bool all_below(std::span<const int32_t> ids, int end) {
  return std::ranges::all_of(ids, [end](int32_t id) { return id >= 0 && id < end; });
}

// The state at a span's end is the live one, which is copied. The ops save the others.
bool saves_at_end(const StepSpan& span) {
  return !span.saves.empty() && span.saves.back().position == span.position + length_of(span);
}

std::span<const StateSave> inner_saves(const StepSpan& span) {
  return span.saves.first(span.saves.size() - (saves_at_end(span) ? 1 : 0));
}

Placement all_on(std::unique_ptr<Device> device) {
  Placement placement;
  placement.rows.push_back({std::numeric_limits<int>::max(), std::move(device)});
  return placement;
}

}  // namespace

DeviceRunner::DeviceRunner(const ModelFiles& files, std::unique_ptr<Device> device,
                           const RunnerOptions& options)
    : placement_(all_on(std::move(device))),
      device_(placement_.device_of(0)),
      weights_(files, options.quantise),
      family_(read_family(files, weights_)) {
  const ModelShape& shape = family_->shape();
  const bool gpu = is_gpu(device_.info());
  limits_ = wanted_limits(shape, options, gpu);
  logit_rows_ = logit_rows(limits_, gpu);
  exit_layer_ = options.early_exit ? shape.last_layer_with_state() : shape.layer_count();
  memory_ = {.device = device_.info().name,
             .gpu = gpu,
             .free = device_.free_memory(),
             .weights = weights_.bytes(),
             .working = working_bytes()};
  limits_ = fit_pool(limits_, shape, options, memory_);
  memory_.working = working_bytes();

  allocate_working_memory();
  weights_.load(placement_, options.threads);
  device_.reserve(limits_.step_tokens);
  device_.synchronize();

  // Only the device knows what its layouts and scratch memory take, so count again.
  const size_t used = memory_.free - std::min(memory_.free, device_.free_memory());
  if (gpu && used > memory_.weights + memory_.working) {
    memory_.working = used - memory_.weights;
    limits_ = fit_pool(limits_, shape, options, memory_);
  }
  const Retention& kept = limits_.retention;
  cache_ = std::make_unique<CacheMemory>(
      placement_, shape, options,
      PoolSizes{limits_.pages, kept.window_pages, kept.saved_states + limits_.slots});
}

// Steps in flight still use the memory that is about to be freed.
DeviceRunner::~DeviceRunner() {
  try {
    device_.synchronize();
  } catch (const std::exception& error) {
    spdlog::debug("while closing {}: {}", device_.info().name, error.what());
  }
}

size_t DeviceRunner::working_bytes() const {
  return Workspace::bytes(device_, shape(), batch_limits(limits_), logit_rows_) +
         SlotSamplers::bytes(limits_.slots, limits_.vocab);
}

void DeviceRunner::allocate_working_memory() {
  const ModelShape& shape = family_->shape();
  const int rows = limits_.step_tokens;
  batches_ = std::make_unique<StepBatches>(device_, shape, batch_limits(limits_), exit_layer_);
  workspace_ = std::make_unique<Workspace>(device_, shape, batch_limits(limits_), logit_rows_);
  samplers_ = std::make_unique<SlotSamplers>(device_, limits_.slots, shape.vocab);
  inputs_ = device_.allocate(input_bytes(rows));
  samples_ = device_.allocate(sizeof(SampleResult) * rows);
  device_.zero(samples_.get(), sizeof(SampleResult) * rows);
  for (int i = 0; i < 2 * limits_.depth; ++i)
    flights_.push_back({.samples = device_.allocate_host(sizeof(SampleResult) * rows),
                        .ended = device_.create_event()});
}

void DeviceRunner::start(int slot, const Sampling& sampling, std::span<const Token> generated) {
  samplers_->start(slot, sampling, generated);
}

void DeviceRunner::restore(int slot, int block) {
  expect(slot >= 0 && slot < limits_.slots && block >= 0 && block < limits_.retention.saved_states,
         "there is no such slot or saved state");
  cache_->copy_state(live_block(slot), block);
}

// Kernels trust their indices, so a caller's mistake must stop here.
void DeviceRunner::check(std::span<const StepSpan> spans) const {
  expect(!spans.empty() && std::ssize(spans) <= limits_.slots, "a step has no spans or too many");
  int rows = 0;
  for (const StepSpan& span : spans) {
    const int end = span.position + length_of(span);
    rows += length_of(span);
    expect(span.slot >= 0 && span.slot < limits_.slots, "a span has no valid slot");
    expect(span.position >= 0 && end <= limits_.context, "a span lies outside the context");
    check_cache(span);
    expect(all_below(span.tokens, limits_.vocab) && all_below(span.score, limits_.vocab),
           "a token is outside the vocabulary");
    expect(std::ssize(span.score) + (span.sample ? 1 : 0) <= length_of(span),
           "a span has more results than tokens");
  }
  expect(rows <= limits_.step_tokens, "a step has too many tokens");
}

void DeviceRunner::check_cache(const StepSpan& span) const {
  const Retention& kept = limits_.retention;
  const int end = span.position + length_of(span);
  expect(std::ssize(span.pages) * kPageTokens >= end && all_below(span.pages, limits_.pages),
         "a span lacks valid pages");
  const int first_page = first_key(span.position, kept.window) / kPageTokens;
  expect(kept.window == 0 || (std::ssize(span.window_pages) * kPageTokens >= end &&
                              all_below(span.window_pages.subspan(first_page), kept.window_pages)),
         "a span lacks valid window pages");
  int after = span.position;
  for (const auto [position, block] : span.saves) {
    const bool inside = position < end && position % kCheckpointTokens == 0;
    expect(
        position > after && (inside || position == end) && block >= 0 && block < kept.saved_states,
        "a span has an invalid save");
    after = position;
  }
}

void DeviceRunner::flatten(std::span<const StepSpan> spans) {
  rows_.spans.clear();
  rows_.tokens.clear();
  rows_.needed.clear();
  rows_.needed_tokens.clear();
  rows_.sampling.clear();
  rows_.parked.clear();
  rows_.scores = false;
  rows_.only_decodes = true;
  rows_.keep_logits = std::ranges::any_of(spans, &StepSpan::keep_logits);
  for (const StepSpan& span : spans) {
    const auto first = static_cast<int>(rows_.tokens.size());
    const int length = length_of(span);
    rows_.spans.push_back({span.position, length, span.pages, span.window_pages,
                           live_block(span.slot), inner_saves(span)});
    if (span.tokens.empty()) rows_.tokens.push_back(~span.slot);
    rows_.tokens.insert(rows_.tokens.end(), span.tokens.begin(), span.tokens.end());
    for (int i = 0; i < std::ssize(span.score); ++i) {
      rows_.needed.push_back(first + i);
      rows_.sampling.push_back(samplers_->scoring_row(span.slot, span.score[i]));
    }
    if (span.sample) {
      if (span.park) rows_.parked.push_back({static_cast<int>(rows_.needed.size()), span.slot});
      rows_.needed.push_back(first + length - 1);
      rows_.sampling.push_back(
          span.park ? SampleRow{} : samplers_->sampling_row(span.slot, span.position + length));
    }
    if (length > 1 || !span.sample) rows_.only_decodes = false;
    if (!span.score.empty()) rows_.scores = true;
  }
  for (const int row : rows_.needed) rows_.needed_tokens.push_back(rows_.tokens[row]);
}

// Tokens come first, so that a replayed step finds them at the address it recorded.
const SampleRow* DeviceRunner::upload_rows(StepInputs& inputs) {
  packed_rows_.clear();
  inputs = {.rows = static_cast<int>(rows_.tokens.size()),
            .tokens = pack(rows_.tokens, packed_rows_, inputs_),
            .chosen = samplers_->chosen(),
            .needed = static_cast<int>(rows_.needed.size()),
            .needed_rows = pack(rows_.needed, packed_rows_, inputs_),
            .needed_tokens = pack(rows_.needed_tokens, packed_rows_, inputs_),
            .exit_layer = rows_.scores ? family_->shape().layer_count() : exit_layer_};
  const SampleRow* sampling = pack(rows_.sampling, packed_rows_, inputs_);
  device_.upload(inputs_.get(), packed_rows_.data(), packed_rows_.size());
  return sampling;
}

// Gives the rows that need logits, if there are any.
Tensor DeviceRunner::run_layers(Step& step, int needed) const {
  Tensor x = family_->embed(step);
  for (int layer = 0; layer < family_->shape().layer_count(); ++layer) {
    step.enter_layer(layer);
    x = family_->layer(step, layer, x);
    if (!step.output_is_needed()) return {};
    x = step.needed_rows(x);
  }
  return needed > 0 ? step.leave_layers(x) : Tensor{};
}

void DeviceRunner::compute(const StepInputs& inputs, const SampleRow* sampling,
                           float* kept_logits) {
  Step step(device_, family_->shape(), *workspace_, *batches_, *cache_, inputs);
  if (rows_.only_decodes) {
    device_.replay(inputs.rows, [&] { family_->logits(step, run_layers(step, inputs.needed)); });
    sample({static_cast<float*>(workspace_->logits.get()), inputs.rows, limits_.vocab}, 0, sampling,
           kept_logits);
    return;
  }
  const Tensor x = run_layers(step, inputs.needed);
  for (int first = 0; first < inputs.needed; first += logit_rows_) {
    const Tensor tile{x.data + ptrdiff_t{first} * x.cols,
                      std::min(logit_rows_, inputs.needed - first), x.cols};
    sample(family_->logits(step, tile), first, sampling, kept_logits);
  }
}

// `logits` are those of the needed rows from `first` on.
void DeviceRunner::sample(Tensor logits, int first, const SampleRow* sampling, float* kept_logits) {
  if (rows_.keep_logits)
    device_.download(kept_logits + ptrdiff_t{first} * logits.cols, logits.data,
                     sizeof(float) * logits.rows * logits.cols);
  int parked = 0;
  for (const auto [needed, slot] : rows_.parked) {
    if (needed < first || needed >= first + logits.rows) continue;
    samplers_->park(slot, logits.data + ptrdiff_t{needed - first} * logits.cols);
    ++parked;
  }
  if (parked < logits.rows)
    device_.sample(logits, sampling + first, static_cast<SampleResult*>(samples_.get()) + first);
}

DeviceRunner::Flight& DeviceRunner::begin_flight(bool forward) {
  const auto others = static_cast<int>(launched_ - collected_) - forward_flights_;
  expect((forward ? forward_flights_ : others) < limits_.depth, "too many steps are in flight");
  Flight& flight = flights_[launched_ % flights_.size()];
  flight.forward = forward;
  flight.parked.clear();
  flight.logit_count = 0;
  flight.tiles = {};
  return flight;
}

void DeviceRunner::end_flight(Flight& flight, int samples) {
  flight.sample_count = samples;
  if (samples > std::ssize(flight.parked))
    device_.download(flight.samples.get(), samples_.get(), sizeof(SampleResult) * samples);
  flight.ended->record();
  forward_flights_ += flight.forward ? 1 : 0;
  ++launched_;
}

void DeviceRunner::launch(std::span<const StepSpan> spans) {
  Flight& flight = begin_flight(true);
  check(spans);
  flatten(spans);
  StepInputs inputs;
  const SampleRow* sampling = upload_rows(inputs);
  flight.parked = rows_.parked;
  flight.tiles = batches_->assign(rows_.spans, rows_.needed, inputs.exit_layer);
  flight.logit_count = rows_.keep_logits ? rows_.needed.size() * limits_.vocab : 0;
  if (flight.logit_count > flight.logit_room) {
    flight.logits = device_.allocate_host(sizeof(float) * flight.logit_count);
    flight.logit_room = flight.logit_count;
  }
  compute(inputs, sampling, static_cast<float*>(flight.logits.get()));
  for (const StepSpan& span : spans) {
    if (saves_at_end(span)) cache_->copy_state(span.saves.back().block, live_block(span.slot));
  }
  end_flight(flight, inputs.needed);
}

void DeviceRunner::sample_parked(std::span<const ParkedSample> samples) {
  Flight& flight = begin_flight(false);
  expect(!samples.empty() && std::ssize(samples) <= limits_.slots, "no samples, or too many");
  const Tensor logits{static_cast<float*>(workspace_->logits.get()),
                      static_cast<int>(samples.size()), limits_.vocab};
  rows_.sampling.clear();
  for (const ParkedSample& sample : samples) {
    expect(sample.slot >= 0 && sample.slot < limits_.slots &&
               std::ssize(sample.allowed) == mask_words(limits_.vocab),
           "a parked sample has no valid slot or mask");
    float* row = logits.data + rows_.sampling.size() * logits.cols;
    rows_.sampling.push_back(samplers_->unpark(sample, row));
  }
  packed_rows_.clear();
  const SampleRow* sampling = pack(rows_.sampling, packed_rows_, inputs_);
  device_.upload(inputs_.get(), packed_rows_.data(), packed_rows_.size());
  device_.sample(logits, sampling, static_cast<SampleResult*>(samples_.get()));
  end_flight(flight, logits.rows);
}

bool DeviceRunner::ready() const {
  return collected_ < launched_ && flights_[collected_ % flights_.size()].ended->done();
}

StepResult DeviceRunner::collect() {
  expect(collected_ < launched_, "no step is in flight");
  const Flight& flight = flights_[collected_++ % flights_.size()];
  forward_flights_ -= flight.forward ? 1 : 0;
  flight.ended->wait();
  const auto* samples = static_cast<const SampleResult*>(flight.samples.get());
  const auto* logits = static_cast<const float*>(flight.logits.get());
  StepResult result{.tiles = flight.tiles, .logits = {logits, logits + flight.logit_count}};
  result.samples.reserve(flight.sample_count);
  for (int i = 0; i < flight.sample_count; ++i) {
    if (!std::ranges::binary_search(flight.parked, i, {}, &ParkedRow::needed))
      result.samples.push_back(samples[i]);
  }
  return result;
}

}  // namespace tessera
