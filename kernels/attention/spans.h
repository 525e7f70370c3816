// The check that every back end's Batch makes of its spans.
#pragma once

#include <span>

#include "kernels/device/types.h"

namespace tessera {

// Throws unless the spans are within the limits, and their block tables long enough.
void check_spans(std::span<const BatchSpan> spans, HeadShape shape, BatchLimits limits);

}  // namespace tessera
