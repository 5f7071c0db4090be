def post_worker_init(worker):
    from shop_web import client, engine

    engine.start()
    client.start()


def worker_exit(server, worker):
    from shop_web import client, engine

    client.close()
    engine.close()
