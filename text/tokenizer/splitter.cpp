#include "text/tokenizer/splitter.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include <array>
#include <cstdint>
#include <utility>

#include "text/tokenizer/vocabulary.h"

namespace tessera {
namespace {

std::string error_message(int code) {
  std::array<PCRE2_UCHAR, 256> message{};
  pcre2_get_error_message(code, message.data(), message.size());
  return reinterpret_cast<const char*>(message.data());
}

// PCRE2's \s also matches U+180E, which Unicode and Oniguruma no longer count as a space.
std::string to_pcre2_dialect(std::string_view pattern) {
  std::string out;
  while (!pattern.empty()) {
    const std::string_view next = pattern.substr(0, pattern[0] == '\\' ? 2 : 1);
    if (next == "\\s") {
      out += "\\p{White_Space}";
    } else if (next == "\\S") {
      out += "\\P{White_Space}";
    } else {
      out += next;
    }
    pattern.remove_prefix(next.size());
  }
  return out;
}

std::shared_ptr<pcre2_code> compile(const std::string& pattern) {
  const std::string source = to_pcre2_dialect(pattern);
  int error = 0;
  PCRE2_SIZE offset = 0;
  pcre2_code* code =
      pcre2_compile(reinterpret_cast<PCRE2_SPTR>(source.data()), source.size(),
                    PCRE2_UTF | PCRE2_UCP | PCRE2_MULTILINE, &error, &offset, nullptr);
  if (code == nullptr)
    throw TokenizerError("bad pre-tokenizer pattern '" + pattern + "': " + error_message(error));
  pcre2_jit_compile(code, PCRE2_JIT_COMPLETE);  // Where this fails, PCRE2 interprets.
  return {code, pcre2_code_free};
}

// One thread's scratch space for matching.
class Matcher {
 public:
  Matcher() {
    // The default limits would refuse one word of some megabytes.
    pcre2_set_match_limit(context_.get(), UINT32_MAX);
    pcre2_jit_stack_assign(context_.get(), nullptr, stack_.get());
  }

  // Without a match, the empty range at the end.
  std::pair<size_t, size_t> find(const pcre2_code* pattern, std::string_view text, size_t from) {
    const int result =
        pcre2_match(pattern, reinterpret_cast<PCRE2_SPTR>(text.data()), text.size(), from,
                    PCRE2_NO_UTF_CHECK | PCRE2_NOTEMPTY, data_.get(), context_.get());
    if (result == PCRE2_ERROR_NOMATCH) return {text.size(), text.size()};
    if (result < 0) throw TokenizerError("cannot split the text: " + error_message(result));
    const PCRE2_SIZE* match = pcre2_get_ovector_pointer(data_.get());
    return {match[0], match[1]};
  }

 private:
  template <class T>
  using Owned = std::unique_ptr<T, void (*)(T*)>;

  Owned<pcre2_match_data> data_{pcre2_match_data_create(1, nullptr), pcre2_match_data_free};
  Owned<pcre2_match_context> context_{pcre2_match_context_create(nullptr),
                                      pcre2_match_context_free};
  // Address space only, until a pattern that repeats a group needs it.
  Owned<pcre2_jit_stack> stack_{pcre2_jit_stack_create(32 << 10, 64 << 20, nullptr),
                                pcre2_jit_stack_free};
};

}  // namespace

Splitter::Splitter(const std::vector<std::string>& patterns) {
  for (const std::string& pattern : patterns) patterns_.push_back(compile(pattern));
}

void Splitter::split(size_t level, std::string_view text, const Visit& visit) const {
  if (level == patterns_.size()) return visit(text);
  thread_local Matcher matcher;
  for (size_t done = 0; done < text.size();) {
    const auto [begin, end] = matcher.find(patterns_[level].get(), text, done);
    if (begin > done) split(level + 1, text.substr(done, begin - done), visit);
    if (end > begin) split(level + 1, text.substr(begin, end - begin), visit);
    done = end;
  }
}

}  // namespace tessera
