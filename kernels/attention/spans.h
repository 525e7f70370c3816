// The check that every back end's Batch makes of its spans.
#pragma once

#include <span>

#include "kernels/device/types.h"

namespace tessera {

// Throws unless the spans are within the limits, their block tables long enough, and their drafts
// and images as BatchSpan describes.
void check_spans(std::span<const BatchSpan> spans, HeadShape shape, BatchLimits limits,
                 Phase phase);

}  // namespace tessera
