#include "interop/cover/spellings.hpp"

#include <algorithm>
#include <deque>

namespace dscheckpoint::interop {

std::vector<aio::Path> spellings_of(aio::Context& context, const aio::Path& path) {
  if (!is_local(path)) return {store::Place(path)};
  constexpr unsigned most_links = 40; // Linux's limit, past which the file cannot be opened
  aio::Path resolved;                 // the parts so far, none of which is a link
  std::deque<aio::Path> rest;
  const auto go_through = [&](aio::Path next) {
    for (; !aio::is_root(next); next = next.parent_path()) rest.push_front(next.filename());
    if (!next.empty()) resolved = next;
    std::erase_if(rest, [](const aio::Path& part) { return part.empty() || part == "."; });
  };
  go_through(aio::absolute_path(path));
  std::vector<aio::Path> spellings;
  for (unsigned link_count = 0; !rest.empty();) {
    const aio::Path next = rest.front() == ".." ? resolved.parent_path() : resolved / rest.front();
    rest.pop_front();
    const auto status = status_if_visible(context, next, aio::Links::keep);
    if (!status || status->type != aio::FileType::link || ++link_count > most_links) {
      resolved = next;
      continue;
    }
    if (std::ranges::find(rest, "..") == rest.end()) {
      aio::Path& spelling = spellings.emplace_back(next);
      for (const aio::Path& part : rest) spelling /= part;
    }
    go_through(aio::read_link(context, next));
  }
  spellings.push_back(resolved);
  return spellings;
}

} // namespace dscheckpoint::interop
