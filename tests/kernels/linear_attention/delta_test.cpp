// The gated delta net against its recurrence in float64. A state is judged by what follows from it.
#include "kernels/linear_attention/ops.h"

#include <doctest/doctest.h>
#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <map>
#include <numeric>
#include <utility>

#include "tests/kernels/harness.h"
#include "tests/kernels/inputs.h"

namespace tessera::test {
namespace {

constexpr int kSize = kDeltaHeadSize;
constexpr float kEps = 1e-6F;

using Head = std::array<double, kSize>;
using Heads = DeltaNet::Heads;
using Gate = DeltaNet::Gate;

double sigmoid(double x) { return 1 / (1 + std::exp(-x)); }
double squares(const Head& x) { return std::inner_product(x.begin(), x.end(), x.begin(), 0.0); }

// Some tokens of a sequence, on the state slot `block`.
struct Piece {
  int sequence, position, tokens, block;
  std::vector<StateCheckpoint> checkpoints;
};
using Step = std::vector<Piece>;

// Weights, and the projections of whole sequences, as rows of [qkv | z | alpha | beta | padding].
class Layer {
 public:
  Layer(DeltaNet net, const std::vector<int>& lengths)
      : net_(net),
        lengths_(lengths),
        z_(net.shape.conv_width()),
        alpha_(z_ + net.shape.value_width()),
        beta_(alpha_ + net.shape.value_heads),
        cols_((beta_ + net.shape.value_heads) / 4 * 4 + 4) {
    Random random(cols_ + lengths[0]);
    conv = random.normals(static_cast<size_t>(z_) * kDeltaTaps, 0.5F);
    for (int head = 0; head < net.shape.value_heads; ++head) {
      decay_rate.push_back(-std::exp(random.between(-6, 0)));
      decay_bias.push_back(random.between(-2, 1));
    }
    for (int col = 0; col < kSize; ++col) norm.push_back(random.between(0.5F, 1.5F));
    for (const int length : lengths)
      rows_.push_back(random.normals(static_cast<size_t>(length) * cols_));
  }

  enum Part : uint8_t { kQueries, kKeys, kValues, kZ, kAlpha, kBeta };

  // Calls change(position, column within the part, value).
  void edit(Part part, const std::function<void(int, int, float&)>& change) {
    const int width = net_.shape.key_width();
    const int starts[] = {0, width, 2 * width, z_, alpha_, beta_, beta_ + net_.shape.value_heads};
    for (std::vector<float>& rows : rows_)
      for (int position = 0; position < std::ssize(rows) / cols_; ++position)
        for (int col = starts[part]; col < starts[part + 1]; ++col)
          change(position, col - starts[part], rows[position * cols_ + col]);
  }

  // Each sequence on a state slot of its own. Sequence i takes sizes[(step + i) % count] tokens a
  // step.
  std::vector<Step> cut(const std::vector<int>& sizes) const {
    std::vector<Step> steps;
    for (int i = 0; i < std::ssize(lengths_); ++i) {
      for (int step = 0, done = 0; done < lengths_[i]; ++step) {
        const int tokens = std::min(sizes[(step + i) % sizes.size()], lengths_[i] - done);
        if (step == std::ssize(steps)) steps.emplace_back();
        steps[step].push_back({i, done, tokens, kBlocks - 1 - i});
        done += tokens;
      }
    }
    return steps;
  }

  // In each phase, and with the steps' phases in turn.
  void check(const std::string& name, const std::vector<std::vector<Step>>& histories) const {
    const auto answers = solve();
    for_each_target(name, [&](Target& target) {
      for (const std::vector<Step>& steps : histories) {
        for (const Phase phase : kPhases) run(target, name, steps, answers, {&phase, 1});
        if (steps.size() > 1) run(target, name, steps, answers, kPhases);
      }
    });
  }

  // The first history must have every token.
  void check_bits(Phase phase, const std::vector<std::vector<Step>>& histories) const {
    const auto answers = solve();
    for_each_target("bits", [&](Target& target) {
      const Results first = run(target, "bits", histories.front(), answers, {&phase, 1});
      for (size_t i = 1; i < histories.size(); ++i)
        for (const auto& [token, row] : run(target, "bits", histories[i], answers, {&phase, 1}))
          target.expect(same_bits(row, first.at(token)),
                        fmt::format("position {} differs in history {}", token.second, i));
    });
  }

  std::vector<float> conv, decay_rate, decay_bias, norm;

 private:
  static constexpr int kBlocks = 8;

  // One head of one token. Errors in S^T q are measured against `scale`: S's size, after the norm.
  struct Answer {
    Head values, scale;
  };

  using Results = std::map<std::pair<int, int>, std::vector<float>>;  // By sequence and position.

  std::vector<std::vector<Answer>> solve() const {
    std::vector<std::vector<Answer>> answers(lengths_.size());
    const int heads = net_.shape.value_heads;
    for (size_t i = 0; i < answers.size(); ++i) {
      answers[i].resize(static_cast<size_t>(lengths_[i]) * heads);
      parallel_for(heads, [&](int head) { recur(rows_[i], head, answers[i]); });
    }
    return answers;
  }

  Head convolved(const std::vector<float>& rows, int position, int first_col) const {
    Head head{};
    for (int i = 0, col = first_col; i < kSize; ++i, ++col) {
      for (int back = 0; back < kDeltaTaps && back <= position; ++back)
        head[i] +=
            double{conv[(col + 1) * kDeltaTaps - 1 - back]} * rows[(position - back) * cols_ + col];
      head[i] *= sigmoid(head[i]);
    }
    return head;
  }

  void recur(const std::vector<float>& rows, int head, std::vector<Answer>& answers) const {
    const auto [key_heads, heads] = net_.shape;
    const int key_head = net_.heads == Heads::kTiled ? head % key_heads : head * key_heads / heads;
    std::vector<Head> memory(kSize);  // [value][key]
    Head largest{};                   // The recent maximum of each row's L2 norm.
    for (int t = 0; t < std::ssize(rows) / cols_; ++t) {
      const float* row = &rows[static_cast<size_t>(t) * cols_];
      const Head q = convolved(rows, t, key_head * kSize);
      const Head k = convolved(rows, t, (key_heads + key_head) * kSize);
      const Head v = convolved(rows, t, (2 * key_heads + head) * kSize);
      const double q_gain = 1 / std::sqrt((squares(q) + kEps) * kSize);
      const double k_gain = 1 / std::sqrt(squares(k) + kEps);
      const double softplus = std::log1p(std::exp(double{row[alpha_ + head]} + decay_bias[head]));
      const double decay = std::exp(decay_rate[head] * softplus);
      Head out{};
      for (int j = 0; j < kSize; ++j) {
        Head& s = memory[j];
        const double recalled =
            decay * k_gain * std::inner_product(s.begin(), s.end(), k.begin(), 0.0);
        const double update = sigmoid(row[beta_ + head]) * (v[j] - recalled);
        for (int i = 0; i < kSize; ++i) s[i] = decay * s[i] + k_gain * k[i] * update;
        out[j] = q_gain * std::inner_product(s.begin(), s.end(), q.begin(), 0.0);
        largest[j] = std::max(decay * largest[j], std::sqrt(squares(s)));
      }
      const double gain = 1 / std::sqrt(squares(out) / kSize + kEps);
      const double typical = std::sqrt(squares(largest) / kSize);
      Answer& answer = answers[t * heads + head];
      for (int j = 0; j < kSize; ++j) {
        const double z = row[z_ + head * kSize + j];
        const double factor = gain * norm[j] * sigmoid(z) * (net_.gate == Gate::kSilu ? z : 1);
        answer.values[j] = factor * out[j];
        answer.scale[j] = std::abs(factor) * (largest[j] + typical) / kSize;
      }
    }
  }

  std::vector<Expected> expected(const Step& step,
                                 const std::vector<std::vector<Answer>>& answers) const {
    std::vector<Expected> all;
    const int heads = net_.shape.value_heads;
    for (const Piece& piece : step) {
      for (int t = piece.position; t < piece.position + piece.tokens; ++t) {
        const auto row = std::span(answers[piece.sequence]).subspan(t * heads, heads);
        double length = 0;
        for (const Answer& answer : row) length += squares(answer.values);
        for (const auto& [values, scale] : row) {
          for (int j = 0; j < kSize; ++j) {
            const double size = std::abs(values[j]) + scale[j];
            all.push_back({all.size(),
                           values[j],
                           {2e-5 * size + 1e-12, 6e-3 * size + 1e-9 * std::sqrt(length) + 1e-4}});
          }
        }
      }
    }
    return all;
  }

  static std::string kernel_for(const Promise& promise, Phase phase) {
    if (!promise.gpu) return "delta/" + promise.set;
    return promise.set != "scalar" && phase == Phase::kPrefill ? "delta/chunked"
                                                               : "delta/recurrent";
  }

  // The steps take `phases` in turn.
  Results run(Target& target, const std::string& name, const std::vector<Step>& steps,
              const std::vector<std::vector<Answer>>& answers,
              std::span<const Phase> phases) const {
    Device& device = target.device();
    const Array<float> weights[] = {
        {target, conv}, {target, decay_rate}, {target, decay_bias}, {target, norm}};
    const DeltaNet net{net_.shape,
                       net_.heads,
                       net_.gate,
                       weights[0].data(),
                       weights[1].data(),
                       weights[2].data(),
                       {weights[3].data(), kEps}};
    constexpr size_t kGap = 16;  // Another layer's share of each state slot.
    const size_t stride = kGap + net.shape.state_bytes();
    const Array<uint8_t> blocks(target, kBlocks * stride);
    const int context = std::ranges::max(lengths_);
    const std::vector<int32_t> pages(pages_for(context));
    const int most = std::reduce(lengths_.begin(), lengths_.end());
    const auto batch = device.create_batch({1, 1, 64}, {most, kBlocks, context, most});

    Results results;
    size_t done = 0;
    for (const Step& step : steps) {
      std::vector<BatchSpan> spans;
      std::vector<float> values;
      for (const auto& [sequence, position, tokens, block, checkpoints] : step) {
        spans.push_back({position, tokens, pages, {}, block, checkpoints});
        const auto first = rows_[sequence].begin() + position * cols_;
        values.insert(values.end(), first, first + tokens * cols_);
      }
      const int rows = static_cast<int>(values.size()) / cols_;
      const int width = net.shape.value_width();
      const TestTensor x(target, values, cols_);
      const TestActivations out(target, rows, width);
      const Array<uint8_t> workspace(target,
                                     device.workspace_bytes(DeltaNetWorkspace{net.shape, rows}));
      target.begin(fmt::format("{}, {} spans, the first of {} tokens after {}", name, spans.size(),
                               spans[0].tokens, spans[0].position));
      target.set_phase(phases[done++ % phases.size()]);
      batch->assign(spans);
      device.run(DeltaNetOp{
          net,
          {columns(x, 0, z_), columns(x, z_, width), columns(x, alpha_, net.shape.value_heads),
           columns(x, beta_, net.shape.value_heads)},
          {blocks.data() + kGap, stride},
          *batch,
          workspace.data(),
          out});
      target.expect_kernels("delta", {kernel_for(target.promise(), target.phase())});
      const std::vector<float> got = out.read();
      target.expect_close("results", got, width, expected(step, answers),
                          target.promise().activation_precision);
      if (workspace.data() != nullptr) workspace.read();
      auto row = got.begin();
      for (const Piece& piece : step)
        for (int token = 0; token < piece.tokens; ++token, row += width)
          results[{piece.sequence, piece.position + token}].assign(row, row + width);
    }
    const std::vector<uint8_t> after = blocks.read();
    for (size_t start = 0; start < after.size(); start += stride)
      target.expect(std::count(&after[start], &after[start + kGap], 0xff) == kGap,
                    "wrote to another layer's state");
    return results;
  }

  DeltaNet net_;
  std::vector<int> lengths_;
  int z_, alpha_, beta_, cols_;
  std::vector<std::vector<float>> rows_;
};

TEST_CASE("delta: each kernel once" * doctest::test_suite("quick")) {
  const Layer layer({{1, 2}}, {75, 3});
  layer.check("two sequences", {layer.cut({37, 1, 38})});
}

TEST_CASE("delta: any cuts of ragged batches give the same results" *
          doctest::test_suite("delta")) {
  for (const DeltaNet net : {DeltaNet{{2, 4}, Heads::kTiled, Gate::kSilu},
                             DeltaNet{{2, 6}, Heads::kGrouped, Gate::kSigmoid}}) {
    const Layer layer(net, {301, 70, 2, 33});
    layer.check(fmt::format("{} value heads", net.shape.value_heads),
                {layer.cut({512}), layer.cut({64, 1, 31, 9, 2, 8, 33}), layer.cut({30, 1, 1, 1})});
  }
}

TEST_CASE("delta: a token's bits depend only on its sequence and phase" *
          doctest::test_suite("delta")) {
  const Layer layer({{2, 4}}, {161, 70, 1, 33});
  const std::vector<Step> alone = {
      {{0, 0, 160, 0, {{128, 1}}}}, {{0, 128, 32, 1}}, {{0, 160, 1, 1}}};
  layer.check_bits(Phase::kPrefill,
                   {layer.cut({512}), layer.cut({32}), layer.cut({64, 32, 96}), alone});
  layer.check_bits(Phase::kDecode,
                   {layer.cut({1}), layer.cut({512}), layer.cut({3, 1, 9, 40}), alone});
}

TEST_CASE("delta: published and unusual numbers of heads" * doctest::test_suite("delta")) {
  for (const DeltaShape shape : {DeltaShape{16, 48}, {3, 3}, {7, 70}}) {
    const Layer layer({shape}, {38, 2});
    layer.check(fmt::format("{} on {} heads", shape.value_heads, shape.key_heads),
                {layer.cut({35, 1, 2})});
  }
}

TEST_CASE("delta: resuming from checkpoints" * doctest::test_suite("delta")) {
  const Layer layer({{1, 2}}, {400});
  // A checkpoint's tails lie in its span, or partly before it, in a long span or a short one.
  const std::vector<Step> steps = {
      {{0, 0, 127, 0}},
      {{0, 127, 256, 0, {{128, 1}, {256, 2}}}},
      {{0, 383, 3, 0, {{384, 3}}}, {0, 128, 126, 1}, {0, 256, 1, 2}},
      {{0, 384, 16, 3}, {0, 386, 1, 0}, {0, 254, 140, 1, {{256, 4}, {384, 5}}}},
      {{0, 256, 20, 4}, {0, 384, 4, 5}, {0, 0, 129, 2, {{128, 6}}}},
      {{0, 128, 9, 6}, {0, 0, 1, 0}}};
  layer.check("saves", {steps});
}

TEST_CASE("delta: nearly equal keys, fully written, never forgotten" *
          doctest::test_suite("delta")) {
  Layer layer({{1, 2}}, {300});
  layer.edit(Layer::kKeys, [](int, int col, float& x) { x = std::sin(1.0F * col) + 0.01F * x; });
  layer.edit(Layer::kBeta, [](int, int, float& x) { x += 9; });
  layer.decay_rate = {0, -1e-4F};
  layer.check("equal keys", {layer.cut({300}), layer.cut({45, 1})});
}

TEST_CASE("delta: very strong decay beside very weak" * doctest::test_suite("delta")) {
  Layer layer({{1, 3}}, {150});
  layer.edit(Layer::kAlpha, [](int position, int head, float& x) {
    if (head > 0) x = position % 11 == 3 ? 300 : x - 12;
  });
  layer.decay_rate = {-50, -100, -1e4F};
  layer.check("strong decay", {layer.cut({150}), layer.cut({45, 1})});
}

TEST_CASE("delta: outliers, and inputs that are tiny or zero" * doctest::test_suite("delta")) {
  for (const auto part : {Layer::kKeys, Layer::kValues, Layer::kZ}) {
    Layer layer({{1, 2}}, {70});
    layer.edit(part, [](int position, int col, float& x) {
      if (position < 5) x = 0;
      if (position < 20) x *= 1e-2F;
      if (position >= 30 && position % 7 == 0 && col % 50 == 0) x = std::copysign(1e5F, x);
    });
    layer.check(fmt::format("outliers in part {}", int{part}), {layer.cut({70}), layer.cut({5})});
  }
}

}  // namespace
}  // namespace tessera::test
