#include "tests/kernels/sparse_attention/listed_case.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <unordered_set>

#include "kernels/sparse_attention/block_ops.h"

namespace tessera::test {

std::vector<int32_t> random_list(Random& random, int kind, int width, int whole) {
  enum Kind : uint8_t { kRising, kShuffled, kPartial, kEmpty, kRepeated, kKinds };
  const int32_t invalid[] = {-1, whole, INT32_MAX, INT32_MIN};
  std::vector<int32_t> list = random.permutation(whole);
  list.resize(std::min(width, whole));
  kind %= kKinds;
  if (kind == kRising) std::ranges::sort(list);
  for (int32_t& entry : list) {
    if (kind == kEmpty || (kind == kPartial && random.below(3) > 0))
      entry = invalid[random.below(4)];
    if (kind == kRepeated && random.below(2) > 0)
      entry = list[random.below(static_cast<int>(list.size()))];
  }
  list.resize(width, -1);
  return list;
}

std::vector<int32_t> cleaned(std::span<const int32_t> blocks, int ratio, int length) {
  std::vector<int32_t> rows;
  std::unordered_set<int32_t> seen;
  for (const int32_t block : blocks)
    if (block >= 0 && (int64_t{block} + 1) * ratio <= length && seen.insert(block).second)
      for (int i = 0; i < ratio; ++i) rows.push_back(block * ratio + i);
  for (int row = length - length % ratio; row < length; ++row) rows.push_back(row);
  return rows;
}

ListedAttention::ListedAttention(HeadShape shape, const std::vector<Chunk>& chunks, int width,
                                 CacheTypes types)
    : shape_(shape),
      width_(width),
      types_(types),
      random_(shape.heads + chunks[0].end()),
      paging_(random_, shape, chunks),
      keys_(types.keys, shape.size, paging_.cache_elements()),
      values_(types.values, shape.size, paging_.cache_elements()),
      queries_(random_.normals(static_cast<size_t>(paging_.limits.rows) * cols())) {
  for (float& value : queries_) value = f16_to_float(float_to_f16(value));
  for (size_t span = 0; span < chunks.size(); ++span)
    for (int length = chunks[span].position + 1; length <= chunks[span].end(); ++length) {
      const auto list = random_list(random_, static_cast<int>(rows_.size()), width, length);
      lists_.insert(lists_.end(), list.begin(), list.end());
      rows_.push_back({span, cleaned(list, 1, length)});
      for (const int key : rows_.back().keys)
        for (int head = 0; head < shape.kv_heads; ++head) fill_slot(paging_.slot(span, key, head));
    }
  solve();
}

float ListedAttention::scale() const { return 2 / std::sqrt(static_cast<float>(shape_.size)); }

void ListedAttention::fill_slot(size_t slot) {
  const auto [place, is_new] = entries_.try_emplace(slot);
  if (!is_new) return;
  auto& [key, value] = place->second;
  for (int i = 0; i < shape_.size; ++i) {
    key.push_back(random_.between(-2, 2));
    value.push_back(random_.between(-2, 2));
  }
  keys_.store(slot, key);
  values_.store(slot, value);
}

void ListedAttention::solve() {
  const size_t size = shape_.size;
  expected_.resize(queries_.size());
  parallel_for(paging_.limits.rows * shape_.heads, [&](int pair) {
    const Row& row = rows_[pair / shape_.heads];
    const int kv_head = pair % shape_.heads / (shape_.heads / shape_.kv_heads);
    Query query{.q = {&queries_[pair * size], size}, .scale = scale(), .types = types_};
    for (const int key : row.keys) {
      const Entry& entry = entries_.at(paging_.slot(row.span, key, kv_head));
      query.keys.push_back({entry.key.data(), entry.value.data()});
    }
    solve_attention(query, pair * size, {&expected_[pair * size], size});
  });
}

std::vector<float> ListedAttention::run(Target& target) const {
  Device& device = target.device();
  const int tokens = paging_.limits.rows;
  const Array keys(target, keys_.bytes());
  const Array values(target, values_.bytes());
  const Array lists(target, lists_);
  const Array<int32_t> rows(target, lists_.size());
  const Array<int32_t> counts(target, tokens);
  const Array no_rotation(target, std::vector<float>(shape_.size / 2));
  std::vector<float> projected = queries_;
  if (is_quantised(types_.keys))  // RopeCacheOp undoes it.
    for (size_t first = 0; first < projected.size(); first += cols())
      hadamard(std::span(projected).subspan(first, cols()));
  const TestTensor raw(target, projected, cols());
  const TestActivations queries(target, tokens, cols());
  const TestActivations out(target, tokens, cols());
  const KvLayer cache{keys.data(), values.data(), paging_.pages, types_.keys, types_.values};
  BatchLimits limits = paging_.limits;
  limits.decode_rows = tokens;
  const auto batch = device.create_batch(shape_, limits);
  device.reserve(tokens);
  batch->assign(paging_.spans);
  device.run(RopeCacheOp{raw, {.frequencies = no_rotation.data()}, *batch, cache, queries});
  device.run(
      ListKeysOp{{lists.data(), nullptr, tokens, width_}, *batch, rows.data(), counts.data()});
  device.run(
      AttentionOp{queries,
                  {.scale = scale(), .selected = {cache, 1, rows.data(), counts.data(), width_}},
                  *batch,
                  cache,
                  out});
  return out.read();
}

double ListedAttention::error(std::span<const float> got) const {
  double worst = 0;
  for (size_t first = 0; first < got.size(); first += cols()) {
    double wrong = 0;
    double right = 1e-300;  // A token without keys has to give exactly zero.
    for (const Expected& e : std::span(expected_).subspan(first, cols())) {
      wrong += std::pow(got[e.index] - e.value, 2);
      right += e.value * e.value;
    }
    worst = std::isnan(wrong) ? HUGE_VAL : std::max(worst, wrong / right);
  }
  return worst;
}

void ListedAttention::check(Target& target, const std::string& kernel) const {
  const std::vector<float> got = run(target);
  target.expect_close("outputs", got, cols(), expected_, target.promise().activation_precision);
  const double found = error(got);
  target.expect(found < kMaxError, fmt::format("the normalised error is {:.2g}", found));
  target.expect_kernels("attention", {kernel});
}

void ListedAttention::check(Where where) const {
  const int tokens = paging_.limits.rows;
  const std::string name = fmt::format(
      "{}/{} heads of {} in {}, {} tokens, lists of {} from up to {} keys", shape_.heads,
      shape_.kv_heads, shape_.size, types_.name(), tokens, width_, paging_.limits.context);
  const auto on = [&](Target& target) {
    const std::string& set = target.promise().set;
    const bool portable = set == "scalar" || set == "simd";
    for (const Phase phase : kPhases) {
      target.set_phase(phase);
      const char* gathered =
          phase == Phase::kDecode ? "attention/gathered-mma-split" : "attention/gathered-mma";
      check(target, portable ? "attention/selected-" + set : gathered);
    }
  };
  for_each_target(name, on, where);
}

}  // namespace tessera::test
