// The store for s3:// URLs.
#pragma once

#include "store/store.hpp"

namespace dscheckpoint::store {

void check_s3_url(const Path& url);
std::unique_ptr<Store> open_s3_store(aio::Context& context, const Path& url);

} // namespace dscheckpoint::store
