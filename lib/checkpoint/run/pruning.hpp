// Rewrites the older steps of a run without some of their values.
#pragma once

#include "checkpoint/read/pattern_set.hpp"
#include "checkpoint/run/step.hpp"

namespace dscheckpoint::checkpoint {

void check_pruning(const Pruning& pruning); // throws ErrorKind::usage

// Whether the step's record says that it has lost all that these patterns match.
bool is_pruned_of(const Step& step, const std::vector<std::string>& drop);

// Reads only the manifest. Returns the bytes that the step would lose, or none if it would lose
// nothing. `patterns` notes which of them have matched.
std::optional<std::uint64_t> find_prunable(aio::Context& context, const Step& step,
                                           PatternSet& patterns);

// Throws ErrorKind::incomplete if the step is no longer the one that was listed. The warnings go to
// the context.
void prune_step(aio::Context& context, const Step& step, const std::vector<std::string>& drop,
                Compression compression);

} // namespace dscheckpoint::checkpoint
