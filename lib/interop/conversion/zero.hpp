// Merges the partitions of a DeepSpeed tag into a model's state dictionary, with the optimizer's
// fp32 weights, as DeepSpeed's zero_to_fp32.py does.
#pragma once

#include "interop/conversion/deepspeed_tag.hpp"

namespace dscheckpoint::interop {

// Throws ErrorKind::usage for pipeline, tensor and expert parallelism.
Derivation consolidate(DeepSpeedTag tag, bool excludes_frozen = false);

// The origin's values as they are, or for a tag of DeepSpeed's the result of consolidate().
Derivation derive_consolidated(aio::Context& context, const Origin& origin, const Unknown& unknown);

} // namespace dscheckpoint::interop
