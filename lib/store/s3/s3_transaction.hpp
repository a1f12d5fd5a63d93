// A save to a bucket. docs/object-storage.md has the protocol.
#pragma once

#include "store/commits.hpp"
#include "store/s3/folder.hpp"

namespace dscheckpoint::store::s3 {

inline constexpr std::uint64_t most_copied_bytes = std::uint64_t{5} << 30;

std::unique_ptr<Transaction> begin_transaction(const Folder& folder, const Call& call,
                                               bool overwrite);
std::unique_ptr<Transaction> join_transaction(const Folder& folder, std::string id);

} // namespace dscheckpoint::store::s3
