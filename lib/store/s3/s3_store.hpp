// The store for s3:// URLs.
#pragma once

#include "store/commits.hpp"
#include "store/store.hpp"

namespace dscheckpoint::store {

void check_s3_url(const Path& url);
std::unique_ptr<Store> open_s3_store(aio::Context& context, const Place& url);
std::unique_ptr<Commits> open_s3_commits(aio::Context& context, const Place& url);

} // namespace dscheckpoint::store
