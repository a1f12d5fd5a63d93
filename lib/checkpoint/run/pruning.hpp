// Rewrites the older steps of a run without some of their values.
#pragma once

#include "checkpoint/read/pattern_set.hpp"
#include "checkpoint/run/step.hpp"

namespace dscheckpoint::checkpoint {

void check_pruning(const Pruning& pruning); // throws ErrorKind::usage

// Whether the step's record says that it has lost all that these patterns match.
bool is_pruned_of(const Step& step, const std::vector<std::string>& drop);

// Whether the step would lose anything. It reads only the manifest. `patterns` notes which of them
// have matched.
bool has_prunable(aio::Context& context, const Step& step, PatternSet& patterns);

// Throws ErrorKind::incomplete if the step is no longer the one that was listed. The warnings go to
// the context. In an incremental run, `base` is an earlier pruned step, so that unchanged weights
// are still stored once.
void prune_step(aio::Context& context, const Step& step, const std::vector<std::string>& drop,
                Compression compression, const aio::Path& base);

} // namespace dscheckpoint::checkpoint
