#include "cli/commands/logits_file.h"

#include <algorithm>
#include <array>
#include <cerrno>
#include <cmath>
#include <cstring>
#include <string_view>
#include <system_error>
#include <utility>

namespace tessera::cli {
namespace {

constexpr std::string_view kMagic = "_logits_";
constexpr float kRange = 16;
constexpr float kLargestCode = 65535;

size_t codes_in_row(size_t vocab) { return vocab + vocab % 2; }

// Subtracting this turns logits into logprobs.
double log_sum_exp(std::span<const float> logits) {
  const float largest = std::ranges::max(logits);
  double sum = 0;
  for (const float logit : logits) sum += std::exp(logit - largest);
  return largest + std::log(sum);
}

}  // namespace

template <class T>
void LogitsWriter::write(std::span<T> items) {
  file_.write(reinterpret_cast<const char*>(items.data()),
              static_cast<std::streamsize>(items.size_bytes()));
  if (!file_.flush()) refuse(path_, "cannot write: {}", std::generic_category().message(errno));
}

LogitsWriter::LogitsWriter(std::filesystem::path path, const Corpus& corpus, int vocab)
    : path_(std::move(path)), file_(path_, std::ios::binary) {
  const std::array header{corpus.chunk_tokens, vocab, static_cast<int>(corpus.chunks())};
  write(std::span(kMagic));
  write<const int>(header);
  write(std::span(corpus.tokens));
}

void LogitsWriter::add(std::span<const float> logits) {
  const auto [smallest, largest] = std::ranges::minmax(logits);
  const float least = std::max(smallest, largest - kRange);
  const float step = (largest - least) / kLargestCode;
  std::vector<uint16_t> codes(codes_in_row(logits.size()));
  for (size_t i = 0; i < logits.size(); ++i)
    if (logits[i] > least) codes[i] = std::lrint((logits[i] - least) / step);
  write<const float>(std::array{step, static_cast<float>(least - log_sum_exp(logits))});
  write(std::span(codes));
}

template <class T>
std::vector<T> LogitsReader::read(size_t count) {
  if (count > unread_.size() / sizeof(T)) refuse(file_.path(), "the file is cut short");
  std::vector<T> items(count);
  std::memcpy(items.data(), unread_.data(), count * sizeof(T));
  file_.require_unchanged();
  unread_ = unread_.subspan(count * sizeof(T));
  return items;
}

LogitsReader::LogitsReader(const std::filesystem::path& path, int vocab) : file_(path) {
  if (!file_.text().starts_with(kMagic))
    refuse(path,
           "this is not a file of logits; write one with -f TEXT and without --kl-divergence");
  unread_ = file_.bytes().subspan(kMagic.size());
  const std::vector<int> header = read<int>(3);
  const int chunks = header[2];
  corpus_.chunk_tokens = header[0];
  if (corpus_.chunk_tokens < 4 || chunks < 1) refuse(path, "the header is damaged");
  if (header[1] != vocab)
    refuse(path, "its vocabulary has {} tokens, and the model's has {}", header[1], vocab);
  corpus_.tokens = read<Token>(static_cast<size_t>(chunks) * corpus_.chunk_tokens);
  if (std::ranges::any_of(corpus_.tokens, [&](Token token) { return token < 0 || token >= vocab; }))
    refuse(path, "a token is outside the vocabulary");
  const size_t row_bytes = 2 * sizeof(float) + sizeof(uint16_t) * codes_in_row(vocab);
  if (unread_.size() / row_bytes <
      corpus_.chunks() * (corpus_.chunk_tokens - corpus_.first_scored()))
    refuse(path, "the file is cut short");
}

Divergence LogitsReader::compare_next(std::span<const float> logits) {
  const std::vector<float> row = read<float>(2);
  const std::vector<uint16_t> codes = read<uint16_t>(codes_in_row(logits.size()));
  const double shift = log_sum_exp(logits);
  Divergence result{.same_top = std::ranges::max_element(codes) - codes.begin() ==
                                std::ranges::max_element(logits) - logits.begin()};
  for (size_t i = 0; i < logits.size(); ++i) {
    const double logprob = row[1] + double{row[0]} * codes[i];
    if (logprob > -kRange) result.nats += std::exp(logprob) * (logprob - (logits[i] - shift));
  }
  return result;
}

}  // namespace tessera::cli
