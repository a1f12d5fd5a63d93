// The two ways to get a Derivation's bytes: as a TensorSet for an export, or as a save's Contents.
#pragma once

#include "checkpoint/derive/derivation.hpp"

namespace dscheckpoint::checkpoint {

// Its manifest is outline_of() the derivation. It serves one operation: it delivers no slices, and
// cannot be reopened. The context must be the one with which the derivation's sets were opened.
std::unique_ptr<TensorSet> derived_set(aio::Context& context, Derivation derivation);

// Its sources read ahead, in the order in which a save takes them. They must not outlive the
// context.
Contents contents_of(aio::Context& context, Derivation derivation);

} // namespace dscheckpoint::checkpoint
