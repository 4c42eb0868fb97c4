#include "runtime/cpu/transport.h"

namespace dtplan::runtime::cpu {

void Transport::send(int from, int to, Array message) {
  Mailbox& mailbox = mailboxes_[to];
  const std::lock_guard lock(mailbox.mutex);
  mailbox.by_sender[from].push_back(std::move(message));
  mailbox.changed.notify_one();
}

Array Transport::receive(int from, int to) {
  Mailbox& mailbox = mailboxes_[to];
  std::unique_lock lock(mailbox.mutex);
  std::deque<Array>& queue = mailbox.by_sender[from];
  mailbox.changed.wait(lock, [&] { return mailbox.is_aborted || !queue.empty(); });
  if (mailbox.is_aborted) throw Aborted{};
  Array message = std::move(queue.front());
  queue.pop_front();
  return message;
}

void Transport::abort() {
  for (Mailbox& mailbox : mailboxes_) {
    const std::lock_guard lock(mailbox.mutex);
    mailbox.is_aborted = true;
    mailbox.changed.notify_one();
  }
}

}  // namespace dtplan::runtime::cpu
