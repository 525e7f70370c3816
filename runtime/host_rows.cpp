#include "runtime/host_rows.h"

#include <algorithm>
#include <ranges>
#include <stdexcept>

#include "kernels/device/host.h"

namespace tessera {
namespace {

constexpr int kMaxThreads = 8;
constexpr size_t kTaskTokens = 4;  // Fewer are not worth waking a thread for.

size_t token_bytes(const HostTable& table) { return sizeof(float) * table.gathered_cols(); }

bool is_pending(Token token) { return token < 0; }

}  // namespace

HostRows::HostRows(Device& device, const std::vector<Target>& targets, const PendingTokens& pending,
                   BatchLimits most, int threads)
    : port_(device.open_port()),
      host_memory_(device.allocate_host(pending.bytes())),
      on_device_(pending),
      on_host_(pending.copy_at(host_memory_.get())),
      downloaded_(device.create_event(Timing::kOff)),
      fetched_(device.create_event(Timing::kOff)),
      tokens_(most.spans),
      pool_(std::min(kMaxThreads, threads > 0 ? threads : cpu::Host().cores())) {
  for (const Target& target : targets)
    feeds_.push_back({target, device.allocate_host(token_bytes(*target.table) * most.rows)});
  fetched_->record();
}

int HostRows::first_layer() const {
  return std::ranges::min(
      feeds_ | std::views::transform([](const Feed& feed) { return feed.target.table->layer(); }));
}

void HostRows::start(int slot, std::span<const Token> known) {
  tokens_[slot].assign(known.begin(), known.end());
}

void HostRows::request(const StepRows& step) {
  step_ = &step;
  if (std::ranges::none_of(step.tokens, is_pending)) return;
  port_->deposit(on_host_.data(), on_device_.data(), on_device_.bytes());
  downloaded_->record();
}

void HostRows::deliver() {
  fetched_->wait();
  gather_spans(false);
  if (std::ranges::any_of(step_->tokens, is_pending)) downloaded_->wait();
  gather_spans(true);
  for (const Feed& feed : feeds_) feed.target.table->require_unchanged();

  // A Device::upload() of this size would wait for the previous step.
  for (const auto& [target, staging] : feeds_)
    port_->fetch(target.rows, staging.get(), token_bytes(*target.table) * step_->tokens.size());
  fetched_->record();
}

// Gathers the rows of the spans that have pending tokens, or else of the others.
void HostRows::gather_spans(bool pending) {
  places_.clear();
  int row = 0;
  for (const BatchSpan& span : step_->spans) {
    const int end = row + span.tokens;
    if (is_pending(step_->tokens[end - 1]) == pending) {
      const int slot = span.slot.value_or(0);
      int position = span.unverified > 0 ? *on_host_.position(slot) : span.position;
      std::vector<Token>& own = tokens_[slot];
      own.resize(std::max<size_t>(own.size(), position + span.tokens));
      for (; row < end; ++row, ++position) {
        const Token token = step_->tokens[row];
        own[position] = is_pending(token) ? on_host_.data()[~token] : token;
        places_.push_back({slot, row, position});
      }
    }
    row = end;
  }
  gather(places_);
}

void HostRows::gather(std::span<const Place> places) {
  for (const Feed& feed : feeds_) {
    const HostTable& table = *feed.target.table;
    const size_t each = table.rule().rows;
    find_rows(table, places);
    const auto tasks = static_cast<int>((places.size() + kTaskTokens - 1) / kTaskTokens);
    pool_.run(tasks, [&](int task, int /*thread*/) {
      const size_t first = task * kTaskTokens;
      const size_t count = std::min(kTaskTokens, places.size() - first);
      table.prefetch(std::span(rows_).subspan(first * each, count * each));
      for (size_t i = first; i < first + count; ++i)
        table.decode(std::span(rows_).subspan(i * each, each),
                     static_cast<float*>(feed.staging.get()) +
                         static_cast<size_t>(places[i].row) * table.gathered_cols());
    });
  }
}

void HostRows::find_rows(const HostTable& table, std::span<const Place> places) {
  const RowRule& rule = table.rule();
  std::vector<Token> recent(rule.tokens);
  rows_.resize(places.size() * rule.rows);
  for (size_t i = 0; i < places.size(); ++i) {
    const auto [slot, row, position] = places[i];
    for (int back = 0; back < rule.tokens; ++back)
      recent[back] = back <= position ? tokens_[slot][position - back] : kBeforeStart;
    rule.find(recent, std::span(rows_).subspan(i * rule.rows, rule.rows));
  }
  if (std::ranges::any_of(rows_, [&](int64_t row) { return row < 0 || row >= table.rows(); }))
    throw std::logic_error("a token's row lies outside its host table");
}

}  // namespace tessera
