// Perplexity by llama-perplexity's method: the text is cut into chunks that are read apart, and the
// second half of each is scored. The same tokens give the KL divergence from a saved run.
#include <fmt/format.h>
#include <spdlog/spdlog.h>

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <functional>
#include <optional>
#include <span>
#include <stdexcept>

#include "cli/commands/commands.h"
#include "cli/commands/logits_file.h"
#include "cli/commands/observed_runner.h"
#include "cli/commands/run_request.h"
#include "cli/commands/statistics.h"
#include "weights/file.h"

namespace tessera::cli {
namespace {

std::string read_without_last_newline(const std::string& path) {
  std::string text = read_utf8(path);
  if (text.ends_with('\n')) text.pop_back();
  return text;
}

std::optional<Token> added_bos(const Tokenizer& tokenizer) {
  const std::vector<Token> added = tokenizer.encode("", {.add_special = true});
  return !added.empty() && added.front() == tokenizer.bos() ? tokenizer.bos() : std::nullopt;
}

Corpus cut_into_chunks(const PerplexityOptions& options, const std::string& text,
                       const Tokenizer& tokenizer) {
  Corpus corpus{options.chunk_tokens,
                tokenizer.encode(text, {.add_special = true, .parse_special = false})};
  if (corpus.chunks() == 0)
    refuse(options.file, "its {} tokens do not fill one chunk of {}; lower -c or add text",
           corpus.tokens.size(), corpus.chunk_tokens);
  return corpus;
}

// Keeps whole chunks, and starts each as the model expects a text to start.
void prepare(Corpus& corpus, int most_chunks, std::optional<Token> bos) {
  const size_t chunks =
      most_chunks > 0 ? std::min<size_t>(corpus.chunks(), most_chunks) : corpus.chunks();
  corpus.tokens.resize(chunks * corpus.chunk_tokens);
  for (size_t i = 0; bos && i < chunks; ++i) corpus.tokens[i * corpus.chunk_tokens] = *bos;
}

using LogitsSink = std::function<void(std::span<const float>)>;

// `sink`, if there is one, sees the logits of each token that counts, in order.
void print_perplexity(Runner& runner, const Corpus& corpus, const LogitsSink& sink) {
  const int length = corpus.chunk_tokens;
  const int first = corpus.first_scored() - 1;  // The row whose logits predict that token.
  const size_t vocab = runner.limits().vocab;
  int row = 0;
  const auto pass_on = [&](const StepResult& step) {
    for (size_t at = 0; at < step.logits.size(); at += vocab, ++row)
      if (first <= row && row + 1 < length) sink(std::span(step.logits).subspan(at, vocab));
  };
  ObservedRunner observed(runner, {.keep_logits = sink != nullptr, .on_step = pass_on});
  Engine engine(observed);

  spdlog::info("scoring {} chunks of {} tokens", corpus.chunks(), length);
  Statistics loss;
  for (size_t i = 0; i < corpus.chunks(); ++i) {
    const std::span chunk = std::span(corpus.tokens).subspan(i * length, length);
    row = 0;
    const std::vector<Update> updates =
        run_request(engine, {.prompts = {{chunk.begin(), chunk.end()}},
                             .sampling = {{.logprobs = 0}},
                             .max_tokens = 0,
                             .score_prompt = true,
                             .cache_prompt = false});
    for (const SampleResult& score : std::span(*updates.front().prompt_scores).subspan(first))
      loss.add(-score.logprob);
    fmt::print("[{}]{:.4f},", i + 1, std::exp(loss.mean()));
    std::fflush(stdout);
  }
  const double estimate = std::exp(loss.mean());
  fmt::print("\nFinal estimate: PPL = {:.4f} +/- {:.5f}\n", estimate,
             estimate * loss.error_of_mean());
}

void print_divergence(Runner& runner, const Corpus& corpus, LogitsReader& base) {
  Statistics nats;
  Statistics same_top;
  print_perplexity(runner, corpus, [&](std::span<const float> logits) {
    const Divergence divergence = base.compare_next(logits);
    nats.add(divergence.nats);
    same_top.add(divergence.same_top ? 100 : 0);
  });
  fmt::print("Mean KLD: {:.8f} +/- {:.8f}\nSame top p: {:.3f} +/- {:.3f} %\n", nats.mean(),
             nats.error_of_mean(), same_top.mean(), same_top.error_of_mean());
}

}  // namespace

void perplexity(PerplexityOptions options) {
  choose_devices(options.runner);
  const std::string text = options.kl_divergence ? "" : read_without_last_newline(options.file);
  const ModelFiles files = options.model.open(options.runner.rope);
  const Tokenizer tokenizer = read_tokenizer(files);
  const ModelSummary summary = summarise_model(files, options.runner);
  if (summary.pooler.task != Task::kGenerate)
    refuse(files.path(), "this model embeds or ranks and predicts no tokens, so has no perplexity");
  const int vocab = summary.vocab;
  std::optional<LogitsReader> base;
  if (options.kl_divergence) base.emplace(options.logits_file, vocab);
  Corpus corpus = base ? base->corpus() : cut_into_chunks(options, text, tokenizer);
  prepare(corpus, options.chunks, added_bos(tokenizer));

  options.runner.slots = 1;
  options.runner.pool_tokens = corpus.chunk_tokens;
  const LoadedModel model = load_model(files, options.runner);
  if (const int context = model.runner->limits().context; corpus.chunk_tokens > context)
    throw std::runtime_error(fmt::format("{} tokens do not fit the model's context of {}",
                                         corpus.chunk_tokens, context));
  std::optional<LogitsWriter> writer;
  LogitsSink sink;
  if (!base && !options.logits_file.empty()) {
    writer.emplace(options.logits_file, corpus, vocab);
    sink = [&](std::span<const float> logits) { writer->add(logits); };
  }
  for (const std::string& line : model.description) spdlog::info("{}", line);
  if (base)
    print_divergence(*model.runner, corpus, *base);
  else
    print_perplexity(*model.runner, corpus, sink);
}

}  // namespace tessera::cli
