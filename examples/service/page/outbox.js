/**
 * Owns the messages that were entered, until the conversation shows them. They outlast a reload. Each keeps its id, so
 * one that is sent again arrives once.
 */
export class Outbox {
  #key;

  constructor(conversationId) {
    this.#key = `outbox/${conversationId}`;
    this.messages = JSON.parse(sessionStorage.getItem(this.#key)) ?? [];
  }

  add(text) {
    const message = { id: crypto.randomUUID(), text };
    this.#keep([...this.messages, message]);
    return message;
  }

  remove(id) {
    const others = this.messages.filter((message) => message.id !== id);
    if (others.length < this.messages.length) this.#keep(others);
  }

  #keep(messages) {
    this.messages = messages;
    sessionStorage.setItem(this.#key, JSON.stringify(messages));
  }
}
