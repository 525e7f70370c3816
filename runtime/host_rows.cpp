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

}  // namespace

HostRows::HostRows(Device& device, const std::vector<Target>& targets, const Token* chosen,
                   BatchLimits most, int pages, int threads)
    : port_(device.open_port()),
      chosen_(chosen),
      chosen_bytes_(sizeof(Token) * most.spans),
      chosen_on_host_(device.allocate_host(chosen_bytes_)),
      downloaded_(device.create_event(Timing::kOff)),
      fetched_(device.create_event(Timing::kOff)),
      tokens_(static_cast<size_t>(pages) * kPageTokens),
      pool_(std::min(kMaxThreads, threads > 0 ? threads : cpu::Host().cores())) {
  for (const Target& target : targets)
    feeds_.push_back({target, device.allocate_host(token_bytes(*target.table) * most.rows)});
  fetched_->record();
}

int HostRows::first_layer() const {
  return std::ranges::min(
      feeds_ | std::views::transform([](const Feed& feed) { return feed.target.table->layer(); }));
}

void HostRows::request(const StepRows& step) {
  step_ = &step;
  known_.clear();
  pending_.clear();
  int row = 0;
  for (const BatchSpan& span : step.spans) {
    for (int position = span.position; position < span.position + span.tokens; ++position, ++row) {
      token_at(span, position) = step.tokens[row];
      (step.tokens[row] < 0 ? pending_ : known_).push_back({&span, row, position});
    }
  }
  if (pending_.empty()) return;
  port_->deposit(chosen_on_host_.get(), chosen_, chosen_bytes_);
  downloaded_->record();
}

void HostRows::deliver() {
  fetched_->wait();
  gather(known_);
  if (!pending_.empty()) downloaded_->wait();
  for (const Place& place : pending_)
    token_at(*place.span, place.position) =
        static_cast<const Token*>(chosen_on_host_.get())[~step_->tokens[place.row]];
  gather(pending_);
  for (const Feed& feed : feeds_) feed.target.table->require_unchanged();

  // A Device::upload() of this size would wait for the previous step.
  for (const auto& [target, staging] : feeds_)
    port_->fetch(target.rows, staging.get(), token_bytes(*target.table) * step_->tokens.size());
  fetched_->record();
}

Token& HostRows::token_at(const BatchSpan& span, int position) {
  const size_t page = span.pages[position / kPageTokens];
  return tokens_[page * kPageTokens + position % kPageTokens];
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
    const auto [span, row, position] = places[i];
    for (int back = 0; back < rule.tokens; ++back)
      recent[back] = back <= position ? token_at(*span, position - back) : kBeforeStart;
    rule.find(recent, std::span(rows_).subspan(i * rule.rows, rule.rows));
  }
  if (std::ranges::any_of(rows_, [&](int64_t row) { return row < 0 || row >= table.rows(); }))
    throw std::logic_error("a token's row lies outside its host table");
}

}  // namespace tessera
