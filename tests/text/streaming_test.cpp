#include "text/streaming.h"

#include <doctest/doctest.h>

#include <algorithm>
#include <random>

namespace tessera {
namespace {

std::string random_text(std::mt19937& random, std::string_view alphabet, size_t longest) {
  std::string text(random() % (longest + 1), ' ');
  for (char& byte : text) byte = alphabet[random() % alphabet.size()];
  return text;
}

template <class Stream>
std::string in_random_pieces(Stream& stream, std::string_view text, std::mt19937& random) {
  std::string out;
  while (!text.empty()) {
    const std::string_view piece = text.substr(0, random() % 4);
    out += stream.push(piece);
    text.remove_prefix(piece.size());
  }
  return out + stream.finish();
}

TEST_CASE("each maximal invalid sequence becomes one U+FFFD") {
  CHECK(to_valid_utf8("aé東🧬\U0010FFFF") == "aé東🧬\U0010FFFF");
  CHECK(to_valid_utf8("\xF0\x9F\xA7z\xE6") == "\uFFFDz\uFFFD");            // Cut short.
  CHECK(to_valid_utf8("\x80\xFF") == "\uFFFD\uFFFD");                      // Never a start.
  CHECK(to_valid_utf8("\xC0\x80\xE0\x9F") == "\uFFFD\uFFFD\uFFFD\uFFFD");  // Overlong.
  CHECK(to_valid_utf8("\xED\xA0\x80") == "\uFFFD\uFFFD\uFFFD");            // A surrogate.
  CHECK(to_valid_utf8("\xF4\x90") == "\uFFFD\uFFFD");                      // Past U+10FFFF.
}

TEST_CASE("a character is held back until it is whole") {
  Utf8Assembler assembler;
  CHECK(assembler.push("a\xE6\x9D") == "a");
  CHECK(assembler.push("\xB1") == "東");
  CHECK(assembler.finish().empty());
}

TEST_CASE("UTF-8 assembles the same however it is cut") {
  std::mt19937 random(1);
  for (int trial = 0; trial < 2000; ++trial) {
    const std::string bytes = random_text(random, "a\x80\x90\xA0\xBF\xC2\xE0\xED\xF0\xF4\xFF", 12);
    Utf8Assembler assembler;
    CHECK(in_random_pieces(assembler, bytes, random) == to_valid_utf8(bytes));
  }
}

TEST_CASE("only what may begin a stop string is held back") {
  StopMatcher matcher({"END", ""});
  CHECK(matcher.push("the EN") == "the ");
  CHECK(matcher.push("E") == "EN");
  CHECK(!matcher.stopped());
  CHECK(matcher.push("ND and more").empty());
  CHECK(matcher.stopped());
  CHECK(matcher.push("more").empty());
  CHECK(matcher.finish().empty());
}

TEST_CASE("stop strings match as a plain search does, however the text is cut") {
  std::mt19937 random(2);
  for (int trial = 0; trial < 2000; ++trial) {
    const std::string text = random_text(random, "ab", 20);
    const std::vector stops{random_text(random, "ab", 6), random_text(random, "abc", 6)};
    std::pair first{std::string::npos, text.size()};  // The earliest end, and its start.
    for (const std::string& stop : stops)
      if (const size_t at = text.find(stop); !stop.empty() && at != std::string::npos)
        first = std::min(first, {at + stop.size(), at});

    StopMatcher matcher(stops);
    CHECK(in_random_pieces(matcher, text, random) == text.substr(0, first.second));
    CHECK(matcher.stopped() == (first.first != std::string::npos));
  }
}

}  // namespace
}  // namespace tessera
