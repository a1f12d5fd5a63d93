// What a conversion can do to the tensors of a Derivation.
#pragma once

#include "interop/conversion/origin.hpp"

namespace dscheckpoint::interop {

// Gives the floating-point tensors that dtype, but for the parts of sparse and quantised tensors.
void cast(Derivation& derivation, DType dtype);

// Adds the weights of a Trainer's or Accelerate's checkpoint to its state tree.
void add_weight_files(Derivation& derivation);
// Keeps the values that the patterns match, and then strips the prefix. Either may be empty.
void select_values(Derivation& derivation, const std::vector<std::string>& only,
                   const std::string& prefix);

// Returns the last source, with each floating-point tensor replaced by the weighted mean. With
// patterns in `only`, other tensors are neither compared nor averaged.
Derivation mean_of(aio::Context& context, std::vector<Derivation> sources,
                   std::span<const double> weights, const std::vector<std::string>& only);

} // namespace dscheckpoint::interop
