// Checking every byte of a checkpoint's shards.
#pragma once

#include "checkpoint/directory.hpp"
#include "dscheckpoint/reader.hpp"

namespace dscheckpoint::checkpoint {

// Checks the shards with these indexes. The report has no statistics: the context has them.
VerifyReport audit_shards(aio::Context& context, const Stored& stored,
                          const std::vector<std::size_t>& shards);
VerifyReport audit(aio::Context& context, const Stored& stored);

} // namespace dscheckpoint::checkpoint
