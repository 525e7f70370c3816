// A host table's rows, through the runner, in a family whose logits show nothing else.
#include "models/layers/host_table.h"

#include <doctest/doctest.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <deque>
#include <filesystem>
#include <functional>
#include <numeric>

#include "runtime/device_runner.h"
#include "tests/models/tiny_model.h"
#include "tests/runtime/checked_device.h"

namespace tessera::test {
namespace {

using Tokens = std::vector<Token>;

constexpr int kVocab = TinyModel::kVocab;
constexpr int kWidth = TinyModel::kWidth;
constexpr int kCols = kWidth / 2;
constexpr std::array kShardRows = {97, 1, 113};
constexpr int kTableRows = 211;
constexpr int kSlots = 3;

void find_rows(std::span<const Token> recent, std::span<int64_t> rows) {
  rows[0] = (recent[0] + 5 * (recent[1] + 2)) % kTableRows;
  rows[1] = (recent[0] + 7 * (recent[2] + 2)) % kTableRows;
}

std::string shard(size_t index) { return "table." + std::to_string(index); }

ModelFiles save_model(TinyModel& model) {
  for (size_t i = 0; i < kShardRows.size(); ++i) model.shapes[shard(i)] = {kShardRows[i], kCols};
  return model.save();
}

// logits = output (embedding + the table's rows)
template <int kTableLayer>
class Lookup final : public Family {
 public:
  static std::unique_ptr<Family> read(const Settings& /*settings*/, WeightSet& weights) {
    return std::make_unique<Lookup>(weights);
  }

  explicit Lookup(WeightSet& weights)
      : embedding_(weights.token_matrix(kWidth, {{"", "model.embed_tokens.weight"}, kVocab})) {
    weights.begin_layer(kTableLayer);
    shape_.host_tables = {weights.host_table({{"", shard(0)}, {"", shard(1)}, {"", shard(2)}},
                                             kCols, {2, 3, find_rows})};
    weights.begin_layer(1);
    output_ = weights.token_matrix(kWidth, {{"", "lm_head.weight"}, kVocab});
  }

  const ModelShape& shape() const override { return shape_; }
  Tensor embed(Step& s) const override { return s.embed(*embedding_); }
  Tensor layer(Step& s, int index, Tensor x) const override {
    if (index != kTableLayer) return x;
    return s.add_normed(x, s.host_rows(*shape_.host_tables[0]), {}, 1, s.new_residual(kWidth));
  }
  Tensor logits(Step& s, Tensor x) const override { return s.logits(s.rms_norm(x, {}), *output_); }

 private:
  ModelShape shape_{.vocab = kVocab,
                    .context = 1024,
                    .hidden_size = kWidth,
                    .attention = {{1, 1, 64}},
                    .layers = std::vector<LayerShape>(2),
                    .residual_width = kWidth,
                    .activation_width = kWidth};
  const MatrixWeight* embedding_;
  const MatrixWeight* output_ = nullptr;
};

std::vector<float> values_of(const ModelFiles& files, const std::vector<std::string>& names) {
  std::vector<float> values;
  for (const std::string& name : names) {
    const StoredTensor& tensor = *files.find(name);
    values.resize(values.size() + tensor.elements());
    std::memcpy(&*(values.end() - tensor.elements()), tensor.data, tensor.bytes);
  }
  return values;
}

using FileAction = std::function<void(const std::filesystem::path&)>;

// Keeps each slot's text, and checks every logit against it. The model's files are closed and
// deleted once it has loaded. Before that, `meddle` gets the file of weights.
class Rig {
 public:
  Rig(const std::vector<std::string>& names, FamilyReader read, const FileAction& meddle = {}) {
    TinyModel model;
    const ModelFiles files = save_model(model);
    embedding_ = values_of(files, {"model.embed_tokens.weight"});
    output_ = values_of(files, {"lm_head.weight"});
    table_ = values_of(files, {shard(0), shard(1), shard(2)});
    Placement placement;
    for (int i = 0; i < std::ssize(names); ++i) {
      placement.rows.push_back({names[i], {i, i + 1 == std::ssize(names) ? 2 : 1}});
    }
    faults_.at(names.size() - 1).slow = true;
    runner_ = std::make_unique<DeviceRunner>(
        files, open_checked(names, faults_), placement,
        RunnerOptions{.threads = 2, .pool_tokens = 512, .slots = kSlots, .step_tokens = 128}, read);
    if (meddle) meddle(files.path() / "model.safetensors");
  }

  void start(int slot, Tokens text, std::vector<int32_t> pages) {
    runner_->start(slot, {{.temperature = 10, .seed = ++seed_}}, {text, text.size()});
    slots_[slot] = {std::move(text), std::move(pages)};
  }

  const Tokens& text(int slot) const { return slots_[slot].text; }

  // With no tokens, the span is the token that the slot sampled last.
  StepSpan span(int slot, int position, int tokens = 0, bool defer = false) const {
    const Slot& own = slots_[slot];
    const bool sample = tokens == 0 || position + tokens == std::ssize(own.text);
    const auto known =
        tokens > 0 ? std::span(own.text).subspan(position, tokens) : std::span<const Token>();
    StepSpan result{slot, position, known, own.pages, {}, sample, true, defer};
    result.phase = tokens == 0 ? Phase::kDecode : Phase::kPrefill;
    return result;
  }

  void launch(const std::vector<StepSpan>& spans) {
    runner_->launch(spans);
    InFlightStep& step = in_flight_.emplace_back();
    for (const StepSpan& span : spans) {
      const int last = span.position + std::max(1, static_cast<int>(span.tokens.size())) - 1;
      if (span.sample) step.logits.emplace_back(span.slot, last);
      if (span.sample && !span.defer) step.samples.push_back(span.slot);
    }
  }

  void sample_deferred(int slot, int position, Token only) {
    std::vector<uint32_t> mask(mask_words(kVocab));
    mask[only / 32] = 1U << only % 32;
    runner_->sample_deferred(std::array{DeferredSample{slot, position, mask}});
    in_flight_.push_back({.samples = {slot}});
  }

  void collect(size_t left = 0) {
    for (; in_flight_.size() > left; in_flight_.pop_front()) {
      const StepResult result = runner_->collect();
      const auto& [logits, samples] = in_flight_.front();
      REQUIRE(result.logits.size() == logits.size() * kVocab);
      for (size_t i = 0; i < logits.size(); ++i)
        check(logits[i].first, logits[i].second, &result.logits[i * kVocab]);
      for (size_t i = 0; i < samples.size(); ++i)
        slots_[samples[i]].text.push_back(result.samples.at(i).token);
    }
  }

 private:
  struct Slot {
    Tokens text;
    std::vector<int32_t> pages;
  };

  struct InFlightStep {
    std::vector<std::pair<int, int>> logits;  // Slots and positions.
    std::vector<int> samples;
  };

  // A wrong row moves the logits by about 0.3.
  void check(int slot, int position, const float* logits) const {
    std::array<Token, 3> recent{};
    for (int i = 0; i < 3; ++i) recent[i] = i <= position ? text(slot).at(position - i) : -1;
    std::array<int64_t, 2> rows{};
    find_rows(recent, rows);
    double worst = 0;
    for (int token = 0; token < kVocab; ++token) {
      double sum = 0;
      for (int i = 0; i < kWidth; ++i)
        sum += double{output_[token * kWidth + i]} *
               (embedding_[recent[0] * kWidth + i] + table_[rows[i / kCols] * kCols + i % kCols]);
      if (const double error = std::abs(sum - logits[token]); !(error < worst)) worst = error;
    }
    CAPTURE(slot);
    CAPTURE(position);
    CHECK(worst < 0.005);
  }

  std::vector<float> embedding_, output_, table_;
  std::array<Faults, 2> faults_;
  std::unique_ptr<DeviceRunner> runner_;
  std::array<Slot, kSlots> slots_;
  std::deque<InFlightStep> in_flight_;
  uint64_t seed_ = 0;
};

Tokens counting(int count, Token first) {
  Tokens tokens(count);
  std::iota(tokens.begin(), tokens.end(), first);
  return tokens;
}

void run_history(Rig& rig) {
  // A prompt in chunks, and one with no predecessors.
  rig.start(0, counting(61, 10), {5, 2});
  rig.start(1, {7}, {0});
  rig.launch({rig.span(0, 0, 60)});
  rig.launch({rig.span(1, 0, 1), rig.span(0, 60, 1)});
  // Decode steps replayed as graphs over a page's edge, each launched before its tokens are known.
  for (int i = 0; i < 6; ++i) {
    rig.collect(1);
    rig.launch({rig.span(0, 61 + i), rig.span(1, 1 + i)});
  }
  rig.collect();

  // A prefix hit on a page that ends in sampled tokens, beside a decoding sequence.
  Tokens branch(rig.text(0).begin(), rig.text(0).begin() + kPageTokens);
  branch.push_back(199);
  rig.start(2, branch, {5, 7});
  rig.launch({rig.span(0, 67), rig.span(2, kPageTokens, 1)});
  // Under a grammar.
  rig.launch({rig.span(2, 65, 0, true), rig.span(1, 7)});
  rig.sample_deferred(2, 66, 33);
  rig.collect(2);
  rig.launch({rig.span(2, 66)});
  rig.collect();
  CHECK(rig.text(2).at(66) == 33);

  // A pre-empted sequence resumes in another slot, and a new one takes its old slot and a used
  // page.
  rig.start(1, rig.text(0), {5, 2});
  rig.start(0, {3, 4}, {7});
  rig.launch({rig.span(1, 68, 1), rig.span(0, 0, 2)});
  rig.launch({rig.span(0, 2), rig.span(1, 69)});
  rig.collect();
}

}  // namespace

TEST_SUITE("host table") {
  TEST_CASE("a token's rows follow its predecessors, whichever device has the layer") {
    const std::string best = device_names().front();
    std::vector<std::vector<std::string>> machines = {{"cpu"}, {"cpu", "cpu"}};
    if (best != "cpu") machines.insert(machines.end(), {{best}, {best, best}, {"cpu", best}});
    for (const auto& names : machines) {
      for (const FamilyReader read : {Lookup<0>::read, Lookup<1>::read}) {
        CAPTURE(names.front());
        CAPTURE(names.size());
        Rig rig(names, read);
        run_history(rig);
      }
    }
  }

  TEST_CASE("a table whose file is overwritten or truncated gives an error, and no logits") {
    const FileAction overwrite = [](const auto& path) { overwrite_in_place(path); };
    const FileAction truncate = [](const auto& path) { std::filesystem::resize_file(path, 0); };
    const std::string best = device_names().front();
    for (const auto& names : {std::vector{best}, std::vector{best, best}}) {
      for (const FileAction& meddle : {overwrite, truncate}) {
        Rig rig(names, Lookup<1>::read, meddle);
        CHECK(refusal_of([&] { run_history(rig); }) ==
              doctest::Contains("model.safetensors: the file was modified while in use"));
      }
    }
  }

  TEST_CASE("a table whose file is replaced keeps its rows") {
    Rig rig({"cpu"}, Lookup<1>::read, [](const auto& path) { replace_by_rename(path); });
    run_history(rig);
  }

  TEST_CASE("a file that is replaced during loading lends the table nothing") {
    TinyModel model;
    const ModelFiles files = save_model(model);
    replace_by_rename(files.path() / "model.safetensors");
    WeightSet weights(files);
    const auto family = Lookup<1>::read(Settings(files), weights);
    std::vector<float> row(kCols);
    family->shape().host_tables[0]->decode(std::array{int64_t{kShardRows[0]}}, row.data());
    CHECK(row == values_of(files, {shard(1)}));
  }

  TEST_CASE("a host table is not among the weights that a device holds") {
    TinyModel model;
    const ModelFiles files = save_model(model);
    WeightSet weights(files);
    const auto family = Lookup<1>::read(Settings(files), weights);
    CHECK(weights.bytes() == 2 * sizeof(float) * kVocab * kWidth);
    CHECK(family->shape().host_tables[0]->bytes() == sizeof(float) * kTableRows * kCols);
  }
}

}  // namespace tessera::test
