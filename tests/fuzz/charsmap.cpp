// A charsmap, whose own bytes are also the text.
#include "text/tokenizer/charsmap.h"

#include "tests/fuzz/fuzz.h"
#include "text/streaming.h"
#include "text/tokenizer/vocabulary.h"

namespace tessera::fuzz {

void test_one(std::string_view input) try {
  const std::string normal = Charsmap(input).apply("a\tﬁ i\u0308Ｆ\r\n" + to_valid_utf8(input));
  require(normal == to_valid_utf8(normal));
} catch (const TokenizerError&) {
  return;
}

}  // namespace tessera::fuzz
