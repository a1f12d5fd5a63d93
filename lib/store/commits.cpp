#include "store/commits.hpp"

#include "base/failure.hpp"
#include "format/names.hpp"

namespace dscheckpoint::store {

bool Spared::covers(std::string_view board_name) const {
  return board_name.substr(0, format::id_digits) == job_id &&
         format::rendezvous_serial(board_name) >= first_serial;
}

void Commits::move_unchecked(const Place& /*to*/) {
  refuse("this store cannot move a damaged checkpoint");
}

void Commits::delete_unchecked() { refuse("this store cannot delete a damaged checkpoint"); }

void tidying(aio::Context& context, const std::function<void()>& work) {
  try {
    work();
  } catch (const Error& error) {
    context.warn(text("could not clear away old files: {}", error.what()));
  }
}

} // namespace dscheckpoint::store
