// Perplexity by llama-perplexity's method: the text is cut into chunks that are read apart, and the
// second half of each is scored.
#include <fmt/format.h>
#include <spdlog/spdlog.h>

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <optional>
#include <span>

#include "cli/commands.h"
#include "cli/driver.h"
#include "cli/statistics.h"
#include "text/streaming.h"
#include "weights/file.h"

namespace tessera::cli {
namespace {

std::string read_corpus(const std::string& path) {
  std::string text = read_text(path);
  const std::string valid = to_valid_utf8(text);
  const auto fault =
      std::min(std::ranges::mismatch(text, valid).in1, std::ranges::find(text, '\0'));
  if (fault != text.end())
    refuse(path, "line {} is not UTF-8 text{}; save the file as UTF-8",
           1 + std::count(text.begin(), fault, '\n'), *fault == '\0' ? " (it has a NUL byte)" : "");
  if (text.ends_with('\n')) text.pop_back();
  return text;
}

std::optional<Token> added_bos(const Tokenizer& tokenizer) {
  const std::vector<Token> added = tokenizer.encode("", {.add_special = true});
  return !added.empty() && added.front() == tokenizer.bos() ? tokenizer.bos() : std::nullopt;
}

}  // namespace

void perplexity(PerplexityOptions options) {
  options.runner.device = choose_device(options.runner.device);
  const std::string text = read_corpus(options.file);
  const ModelFiles files = options.model.open();
  const Tokenizer tokenizer = read_tokenizer(files);
  std::vector<Token> tokens = tokenizer.encode(text, {.add_special = true, .parse_special = false});

  const int length = options.chunk_tokens;
  size_t chunks = tokens.size() / length;
  if (options.chunks > 0) chunks = std::min<size_t>(chunks, options.chunks);
  if (chunks == 0)
    refuse(options.file, "its {} tokens do not fill one chunk of {}; lower -c or add text",
           tokens.size(), length);

  options.runner.slots = 1;
  options.runner.pool_tokens = Driver::pool_tokens(1, length);
  const LoadedModel model = load_model(files, options.runner);
  Driver driver(*model.runner, 1, length, length);
  for (const std::string& line : model.description) spdlog::info("{}", line);
  spdlog::info("scoring {} chunks of {} tokens", chunks, length);

  const std::optional<Token> bos = added_bos(tokenizer);
  const int half = length / 2;
  Statistics loss;
  for (size_t i = 0; i < chunks; ++i) {
    const std::span chunk = std::span(tokens).subspan(i * length, length);
    if (bos) chunk.front() = *bos;
    driver.prefill(0, 0, chunk.first(half), false);
    driver.score(0, half, chunk.subspan(half));
    for (const SampleResult& score : driver.finish()) loss.add(-score.logprob);
    fmt::print("[{}]{:.4f},", i + 1, std::exp(loss.mean()));
    std::fflush(stdout);
  }
  const double estimate = std::exp(loss.mean());
  fmt::print("\nFinal estimate: PPL = {:.4f} +/- {:.5f}\n", estimate,
             estimate * loss.error_of_mean());
}

}  // namespace tessera::cli
