// A save to a bucket. docs/object-storage.md has the protocol.
#pragma once

#include "store/bucket/folder.hpp"
#include "store/commits.hpp"

namespace dscheckpoint::store::bucket {

std::unique_ptr<Transaction> begin_transaction(const Folder& folder, const Call& call,
                                               bool overwrite);
std::unique_ptr<Transaction> join_transaction(const Folder& folder, std::string id);

} // namespace dscheckpoint::store::bucket
