// Pre-tokenization: cuts a text into the words that merges never cross.
#pragma once

#include <functional>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

struct pcre2_real_code_8;

namespace tessera {

class Splitter {
 public:
  // The patterns are in Oniguruma's dialect, as in tokenizer.json.
  explicit Splitter(const std::vector<std::string>& patterns);

  // Each match is a piece, and so is each gap between matches. Needs valid UTF-8.
  using Visit = std::function<void(std::string_view)>;
  void split(std::string_view text, const Visit& visit) const { split(0, text, visit); }

 private:
  void split(size_t level, std::string_view text, const Visit& visit) const;

  std::vector<std::shared_ptr<pcre2_real_code_8>> patterns_;
};

}  // namespace tessera
