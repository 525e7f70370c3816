// The n-gram layer, against its formula in float64.
#include <doctest/doctest.h>
#include <fmt/format.h>

#include "kernels/hyper_connections/gated_ops.h"
#include "tests/kernels/harness.h"
#include "tests/kernels/hyper_connections/gated_inputs.h"

namespace tessera::test::gated {
namespace {

// Sequences, one after the other in the rows.
struct NgramInputs {
  static constexpr int kLead = 4;  // Columns of the projection before the key.

  NgramInputs(std::vector<int> all_lengths, int width, int taps, int dilation, bool fresh = false)
      : lengths(std::move(all_lengths)),
        taps(taps),
        dilation(dilation),
        streams(random, std::accumulate(lengths.begin(), lengths.end(), 0), width, fresh),
        projected(random.activations(streams.rows, cols())),
        kernel(random.normals(size_t{4} * width * taps, 0.5F)) {
    for (auto& weights : norms) weights = random.normals(size_t{4} * width);
  }

  int cols() const { return kLead + 5 * streams.width; }
  int first_row(int sequence) const {
    return std::accumulate(lengths.begin(), lengths.begin() + sequence, 0);
  }

  Random random{7};
  std::vector<int> lengths;
  int taps, dilation;
  HostStreams streams;
  std::vector<float> projected, kernel;
  std::array<std::vector<float>, 3> norms;  // Of the key, the query and the convolution.
};

// The root is steep near zero, so the gate's error grows there. `errors` bounds it, relatively.
Doubles gated_value(const NgramInputs& in, size_t row, const Doubles& x, Doubles& errors) {
  const size_t width = in.streams.width;
  const float* key = &in.projected[row * in.cols() + NgramInputs::kLead];
  const Doubles keys = normed({key, key + x.size()}, in.norms[0]);
  const Doubles queries = normed(x, in.norms[1]);
  Doubles u;
  for (size_t start = 0; start < x.size(); start += width) {
    const double g = std::inner_product(&keys[start], &keys[start] + width, &queries[start], 0.0) /
                     std::sqrt(width);
    const double root = std::sqrt(std::max(std::abs(g), 1e-6));
    for (size_t col = 0; col < width; ++col)
      u.push_back(sigmoid(g > 0 ? root : g < 0 ? -root : 0) * key[x.size() + col]);
    errors.resize(errors.size() + width, 1e-5 + 2e-6 / root);
  }
  return u;
}

std::vector<Expected> ngram_oracle(const NgramInputs& in) {
  std::vector<Expected> expected;
  size_t row = 0;
  for (const int length : in.lengths) {
    std::vector<Doubles> inputs;
    std::vector<Doubles> errors(length);
    for (int position = 0; position < length; ++position, ++row) {
      Doubles sizes;
      const Doubles x = in.streams.joined(row, sizes);
      const Doubles u = gated_value(in, row, x, errors[position]);
      inputs.push_back(normed(u, in.norms[2]));
      for (size_t i = 0; i < x.size(); ++i) {
        double sum = 0;
        double error = 0x1p-21 * sizes[i] + errors[position][i] * std::abs(u[i]);
        for (int tap = in.taps - 1, at = position; tap >= 0 && at >= 0; --tap, at -= in.dilation) {
          const double term = in.kernel[i * in.taps + tap] * inputs[at][i];
          sum += term;
          error += errors[at][i] * std::abs(term);
        }
        expected.push_back({expected.size(), x[i] + u[i] + sum * sigmoid(sum), {error}});
      }
    }
  }
  return expected;
}

// Some tokens of a sequence, whose state is in slot `block`.
struct Piece {
  int sequence = 0;
  int position = 0;
  int tokens = 0;
  int block = 0;
  std::vector<StateCheckpoint> checkpoints;
};
using Steps = std::vector<std::vector<Piece>>;

// Gives the streams of every sequence, as the last step that took each token left them.
class NgramRun {
 public:
  NgramRun(Target& target, const NgramInputs& in)
      : target_(target),
        in_(in),
        kernel_(target, in.kernel),
        norms_{{{target, in.norms[0]}, {target, in.norms[1]}, {target, in.norms[2]}}},
        stride_(NgramLayer{.taps = in.taps, .dilation = in.dilation}.state_bytes(in.streams.width) +
                sizeof(float)),
        states_(target, kBlocks * stride_),
        batch_(target.device().create_batch({1, 1, 64},
                                            {in.streams.rows, kBlocks, kContext, in.streams.rows})),
        result_(in.streams.values.size(), std::numeric_limits<float>::quiet_NaN()) {}

  std::vector<float> run(const Steps& steps) {
    for (const auto& pieces : steps) step(pieces);
    states_.read();
    return result_;
  }

 private:
  static constexpr int kBlocks = 6;
  static constexpr int kContext = 512;

  static std::vector<float> rows_of(const std::vector<float>& all, size_t cols,
                                    const std::vector<int>& rows) {
    std::vector<float> some;
    for (const int row : rows) some.insert(some.end(), &all[row * cols], &all[row * cols] + cols);
    return some;
  }

  void step(const std::vector<Piece>& pieces) {
    const std::vector<int32_t> pages(pages_for(kContext));
    std::vector<BatchSpan> spans;
    std::vector<int> rows;
    for (const auto& [sequence, position, tokens, block, checkpoints] : pieces) {
      spans.push_back({position, tokens, pages, {}, block, checkpoints});
      for (int i = 0; i < tokens; ++i) rows.push_back(in_.first_row(sequence) + position + i);
    }
    batch_->assign(spans);
    const std::vector<float> values = add_ngrams(rows);
    const size_t flat = size_t{4} * in_.streams.width;
    for (size_t i = 0; i < rows.size(); ++i)
      std::copy_n(&values[i * flat], flat, &result_[rows[i] * flat]);
  }

  std::vector<float> add_ngrams(const std::vector<int>& rows) {
    const HostStreams& all = in_.streams;
    const int width = all.width;
    const int flat = 4 * width;
    const TestTensor values(target_, rows_of(all.values, flat, rows), flat);
    const TestTensor gates(target_, rows_of(all.gates, 4, rows), 4);
    const TestTensor branch(target_, rows_of(all.branch, width, rows), width);
    const TestTensor projected(target_, rows_of(in_.projected, in_.cols(), rows), in_.cols());
    const Array<uint8_t> workspace(target_, target_.device().workspace_bytes(GatedHcWorkspace{
                                                static_cast<int>(rows.size()), width, 1}));
    const NgramLayer layer{.key = columns(projected, NgramInputs::kLead, flat),
                           .value = columns(projected, NgramInputs::kLead + flat, width),
                           .key_norm = {norms_[0].data(), kEps},
                           .query_norm = {norms_[1].data(), kEps},
                           .convolution_norm = {norms_[2].data(), kEps},
                           .kernel = kernel_.data(),
                           .taps = in_.taps,
                           .dilation = in_.dilation,
                           .state = {states_.data(), stride_}};
    target_.device().run(
        NgramOp{{values, gates, branch, all.fresh}, layer, *batch_, workspace.data()});
    target_.expect(gates.read() == std::vector<float>(4 * rows.size()), "the gates are not zero");
    workspace.read();
    return values.read();
  }

  Target& target_;
  const NgramInputs& in_;
  Array<float> kernel_;
  std::array<Array<float>, 3> norms_;
  size_t stride_;
  Array<uint8_t> states_;
  std::unique_ptr<Batch> batch_;
  std::vector<float> result_;
};

// In one step, and then in `steps`, which must give the same bits.
void check_ngrams(const NgramInputs& in, const Steps& steps) {
  const std::vector<Expected> expected = ngram_oracle(in);
  Steps whole(1);
  for (int i = 0; i < std::ssize(in.lengths); ++i) whole[0].push_back({i, 0, in.lengths[i], i});
  const auto check = [&](Target& target) {
    const std::vector<float> at_once = NgramRun(target, in).run(whole);
    target.expect_kernels("ngrams", {target.promise().gpu ? "ngrams/portable" : "ngrams/cpu"});
    target.expect_close("streams", at_once, 4 * in.streams.width, expected, kF32);
    for (const Phase phase : kPhases) {
      target.set_phase(phase);
      target.expect(same_bits(at_once, NgramRun(target, in).run(steps)),
                    "the cuts change the bits");
    }
  };
  for_each_target(
      fmt::format("width {}, {} taps, dilation {}", in.streams.width, in.taps, in.dilation), check);
}

}  // namespace

TEST_CASE("n-grams are added" * doctest::test_suite("quick")) {
  check_ngrams({{12}, 36, 4, 3}, {{{0, 0, 11, 1}}, {{0, 11, 1, 1}}});
}

TEST_SUITE("n-grams") {
  TEST_CASE("the n-gram layer makes fresh streams") {
    check_ngrams({{3}, 64, 4, 3, true}, {{{0, 0, 1}}, {{0, 1, 2}}});
  }

  TEST_CASE(
      "the n-gram layer carries its state over ragged steps, and resumes from its checkpoints") {
    // The first checkpoint needs rows of the old state. Sequence 1 is redone from both of its
    // checkpoints.
    const Steps steps = {{{0, 0, 1, 4}, {1, 0, 125, 0}},
                         {{2, 0, 2, 5}, {1, 125, 140, 0, {{128, 1}, {256, 2}}}, {0, 1, 4, 4}},
                         {{0, 5, 1, 4}, {1, 265, 1, 0}, {2, 2, 1, 5}},
                         {{0, 6, 14, 4}, {1, 266, 4, 0}},
                         {{1, 128, 12, 1}},
                         {{1, 256, 10, 2}}};
    check_ngrams({{20, 270, 3}, 260, 4, 3}, steps);
    check_ngrams({{20, 270, 3}, 64, 5, 4}, steps);
    check_ngrams({{20, 270, 3}, 32, 1, 3}, steps);
    check_ngrams({{11}, 2560, 4, 3}, {{{0, 0, 10}}, {{0, 10, 1}}});
  }
}

}  // namespace tessera::test::gated
