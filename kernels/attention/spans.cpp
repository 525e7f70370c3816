#include "kernels/attention/spans.h"

#include <stdexcept>

namespace tessera {
namespace {

void check_drafts(const BatchSpan& span, Phase phase) {
  if (phase != Phase::kDecode && (span.drafts != 0 || span.accepted != nullptr))
    throw std::runtime_error("a prefill span has drafts or follows them");
  if (span.drafts == 0) return;
  if (span.drafts < 0 || span.drafts >= span.tokens || span.drafts > kMaxDrafts)
    throw std::runtime_error("a span's number of drafts is out of range");
  if (!span.checkpoints.empty()) throw std::runtime_error("a span has both drafts and checkpoints");
}

void check_images(const BatchSpan& span, Phase phase) {
  if (phase != Phase::kPrefill && (!span.images.empty() || span.bidirectional))
    throw std::runtime_error("a decoded span has images, or is bidirectional");
  const int end = span.position + span.tokens;
  for (const ImageRange& image : span.images)
    if (image.tokens <= 0 || image.end() <= span.position || image.position >= end ||
        (span.bidirectional_images && image.end() > end))
      throw std::runtime_error("an image lies outside its span");
}

}  // namespace

void check_spans(std::span<const BatchSpan> spans, HeadShape shape, BatchLimits limits,
                 Phase phase) {
  int rows = 0;
  for (const BatchSpan& span : spans) {
    rows += span.tokens;
    if (span.max_length() > limits.context)
      throw std::runtime_error("a span ends past its batch's context");
    const auto given = std::ssize(shape.window > 0 ? span.window_pages : span.pages);
    if (span.first_page + given < pages_for(span.max_length()))
      throw std::runtime_error("a span has too few pages");
    if (span.slot >= limits.spans) throw std::runtime_error("a span's slot is not in its batch");
    check_drafts(span, phase);
    check_images(span, phase);
    if (span.last_key && (phase != Phase::kDecode || *span.last_key < -span.position ||
                          *span.last_key >= span.tokens))
      throw std::runtime_error("a span's last key is out of range, or it is not decoded");
  }
  if (rows > limits.rows || std::ssize(spans) > limits.spans)
    throw std::runtime_error("a step is larger than its batch");
}

}  // namespace tessera
