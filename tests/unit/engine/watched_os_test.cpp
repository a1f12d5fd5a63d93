// Os gives flush and exchange default bodies, so the compiler cannot tell if a wrapper lacks them.
#include "aio/forwarding_os.hpp"
#include "support/watched_os.hpp"
#include "unit/common.hpp"

namespace dscheckpoint::testing {
namespace {

struct CountingOs final : aio::ForwardingOs {
  CountingOs() : ForwardingOs(aio::native_os()) {}

  aio::Status flush(aio::Handle /*handle*/) override {
    ++flush_count;
    return {};
  }
  aio::Status exchange(const Path& /*one*/, const Path& /*other*/) override {
    ++exchange_count;
    return {};
  }

  int flush_count = 0;
  int exchange_count = 0;
};

} // namespace

TEST_CASE("a watched exchange reaches the wrapped Os unless it is refused", "[support]") {
  const auto inner = std::make_shared<CountingOs>();
  WatchedOs os(inner);
  CHECK(os.exchange("one", "other").ok());
  os.refuse(Call::exchange, EIO);
  const aio::Status refused = os.exchange("one", "other");
  CHECK(refused.code == EIO);
  CHECK(std::string(refused.call) == "exchange");
  CHECK(inner->exchange_count == 1);
}

TEST_CASE("a watched flush reaches the wrapped Os unless a close is refused", "[support]") {
  const Scratch scratch;
  const auto inner = std::make_shared<CountingOs>();
  WatchedOs os(inner);
  aio::Handle handle = -1;
  aio::Status direct_status;
  REQUIRE(os.open(scratch / "file", aio::Access::create, false, handle, direct_status).ok());
  CHECK(os.flush(handle).ok());
  os.refuse(Call::close, ENOSPC);
  CHECK(os.flush(handle).code == ENOSPC);
  CHECK(inner->flush_count == 1);
  CHECK(os.close(handle).code == ENOSPC);
  CHECK(os.misuses().empty());
}

} // namespace dscheckpoint::testing
